"""People at the admin, without a browser. They send the forms that they were shown."""

import html
import re

from django.contrib.auth.models import User
from django.test import Client

JOBS = "/admin/django_retrykit/failedjob/"


class Page:
    def __init__(self, person, response):
        self.person, self.response = person, response
        self.address = (response.redirect_chain or [[response.wsgi_request.get_full_path()]])[-1][0]
        self.text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.text)).split())
        assert response.status_code == 200

    def __contains__(self, words):
        return words in self.text

    def __repr__(self):
        return self.text

    def send(self, having='name="as_of"', **changes):
        """The first form that has this in it, with the values of its fields and then these."""
        forms = re.findall(r'<form([^>]*method="post"[^>]*)>(.*?)</form>', self.response.text, re.DOTALL)
        attributes, body = next(form for form in forms if having in "".join(form))
        fields = {}
        for name, value in re.findall(
            r'<input type="(?:hidden|text)"[^>]*? name="([^"]*)" value="([^"]*)"', body
        ):
            fields.setdefault(name, []).append(html.unescape(value))
        action = re.search(r' action="([^"]*)"', attributes)
        return self.person.post(html.unescape(action[1]) if action else self.address, **fields | changes)

    def follow(self, words):
        links = re.findall(r'<a [^>]*?href="([^"]*)"[^>]*>(.*?)</a>', self.response.text, re.DOTALL)
        address = html.unescape(next(href for href, label in links if words in " ".join(label.split())))
        return self.person.open(self.address.partition("?")[0] * address.startswith("?") + address)

    @property
    def listed(self):
        return [job.task_id for job in self.response.context["cl"].result_list]

    @property
    def found(self):
        """On the list of all jobs."""
        return [job.task_id for job, _ in self.response.context["jobs"]]

    @property
    def waiting(self):
        return [job.task_id for job in self.response.context["page"]]


class Person:
    def __init__(self, name):
        self.client = Client()
        self.client.force_login(
            User.objects.get_or_create(username=name, is_staff=True, is_superuser=True)[0]
        )

    def open(self, address="", **query):
        return Page(
            self, self.client.get(JOBS * (not address.startswith("/")) + address, query or None, follow=True)
        )

    def post(self, address, /, **fields):
        return Page(
            self, self.client.post(JOBS * (not address.startswith("/")) + address, fields, follow=True)
        )

    def ask(self, action, jobs, query="", **fields):
        """The confirmation."""
        return self.post(query, action=action, _selected_action=[job.pk for job in jobs], **fields)

    def ask_for_incident(self, action, job, query=""):
        return self.ask(
            action, [job], f"?status__exact=failed&fingerprint={job.fingerprint}{query}", select_across="1"
        )
