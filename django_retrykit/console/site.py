"""An admin site that has only retrykit's pages, and needs none of the admin's apps. This is its URLconf too."""

from typing import Any

from django.contrib.admin import AdminSite
from django.http import HttpRequest
from django.urls import include, path
from django.views.generic import RedirectView
from django.views.i18n import JavaScriptCatalog
from django.views.static import serve

from django_retrykit.admin import FailedJobAdmin
from django_retrykit.console.settings import ADMIN, OWN
from django_retrykit.models import FailedJob

#: These pages of a model's admin read the admin's own table.
_LEFT_OUT = ("django_retrykit_failedjob_history", "django_retrykit_failedjob_delete")


class ConsoleSite(AdminSite):
    def each_context(self, request: HttpRequest) -> dict[str, Any]:
        return {"site_title": "Retrykit", "is_popup": False}

    def get_urls(self) -> list[Any]:
        overview = RedirectView.as_view(pattern_name="admin:django_retrykit_failedjob_overview")
        own = [url for url in self.get_model_admin(FailedJob).urls if url.name not in _LEFT_OUT]
        return [
            path("", overview, name="index"),
            path("jsi18n/", JavaScriptCatalog.as_view(), name="jsi18n"),
            path("django_retrykit/failedjob/", include(own)),
        ]


site = ConsoleSite()
site.register(FailedJob, FailedJobAdmin)

urlpatterns = [
    path("static/admin/<path:path>", serve, {"document_root": ADMIN / "static" / "admin"}),
    path("static/<path:path>", serve, {"document_root": OWN / "static"}),
    path("", site.urls),
]
