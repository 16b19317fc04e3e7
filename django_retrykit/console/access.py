"""Who may use the console: whoever has the link that it printed."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponse, HttpResponseForbidden, HttpResponseRedirect
from django.utils.crypto import constant_time_compare

_Respond = Callable[[HttpRequest], HttpResponse]


@dataclass(frozen=True)
class Operator:
    """Stands in for `request.user`, since the project may have no users."""

    name: str
    is_read_only: bool
    secret: str = field(default_factory=lambda: secrets.token_urlsafe(32), repr=False)
    #: It differs between consoles, so that a browser can have two open.
    cookie: str = field(default_factory=lambda: f"retrykit_{secrets.token_hex(4)}")

    pk = None
    is_active = is_staff = is_authenticated = True

    def get_username(self) -> str:
        return self.name

    def has_perm(self, permission: str, obj: object = None) -> bool:
        return not self.is_read_only or permission == "django_retrykit.view_failedjob"


def guard(respond: _Respond) -> _Respond:
    operator: Any = settings.RETRYKIT_OPERATOR

    def guarded(request: HttpRequest) -> HttpResponse:
        request.get_host()  # raises for a name that another site has pointed at this machine
        if constant_time_compare(request.GET.get("secret", ""), operator.secret):
            response = HttpResponseRedirect("/")
            response.set_cookie(operator.cookie, operator.secret, httponly=True, samesite="Lax")
            return response
        if not constant_time_compare(request.COOKIES.get(operator.cookie, ""), operator.secret):
            return _refusal("Open the link that `retrykit console` printed. It is new at each start.")
        if operator.is_read_only and request.method not in ("GET", "HEAD"):
            return _refusal("This console is read-only.")
        request.user = operator
        return respond(request)

    return guarded


def _refusal(why: str) -> HttpResponse:
    return HttpResponseForbidden(why, content_type="text/plain")
