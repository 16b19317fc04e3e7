from django.contrib import admin
from django.urls import path
from django.views.generic import RedirectView
from shop import views

admin.site.site_header = "Shop administration"

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:django_retrykit_failedjob_overview")),
    path("orders/<int:order_id>/checkout/", views.checkout),
    path("admin/", admin.site.urls),
]
