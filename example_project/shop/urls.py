from django.contrib import admin
from django.urls import path
from django.views.generic import RedirectView

admin.site.site_header = "Shop administration"

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:django_retrykit_failedjob_overview")),
    path("admin/", admin.site.urls),
]
