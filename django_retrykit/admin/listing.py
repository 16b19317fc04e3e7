"""One page of the list of failed jobs."""

from typing import Any

from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ORDER_VAR, ChangeList
from django.http import HttpRequest
from django.urls import reverse

from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.failures import Status


class JobList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        try:
            super().get_results(request)
        except IncorrectLookupParameters:  # the page has gone, and the filter must not go with it
            self.page_num = self.model_admin.get_paginator(
                request, self.queryset, self.list_per_page
            ).num_pages
            super().get_results(request)
        if request.method == "POST":  # an action has its own rows, and draws no list
            return
        jobs: Any = self.result_list
        if (exact := getattr(request, "retrykit_exact", None)) and ORDER_VAR not in self.params:
            jobs = self._with_first(exact)
        self.result_list = jobs = list(jobs)
        owners = get_runtime().batches.owners(
            [(j.job_id, j.generation) for j in jobs if j.status == Status.FAILED]
        )
        for job in jobs:
            site, batch_id = self.model_admin.admin_site, owners.get(job.job_id)
            job.batch_address = batch_id and reverse(
                "admin:django_retrykit_failedjob_batch", args=[batch_id], current_app=site.name
            )

    def _with_first(self, keys: set[int]) -> list[Any]:
        """In two queries, since one order for both would sort every row that matches."""
        size = (
            self.list_per_page
            if self.multi_page and not (self.show_all and self.can_show_all)
            else self.result_count
        )
        start = (self.page_num - 1) * size if size < self.result_count else 0
        first, rest = self.queryset.filter(pk__in=keys), self.queryset.exclude(pk__in=keys)
        jobs = list(first[start : start + size])
        skipped = 0 if jobs else start - first.count()
        return jobs + list(rest[skipped : skipped + size - len(jobs)])
