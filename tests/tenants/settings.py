from tests.project.settings import *  # noqa: F403
from tests.project.settings import DATABASES, INSTALLED_APPS

SHARED_APPS = INSTALLED_APPS = ["django_tenants", "tests.tenants", *INSTALLED_APPS]
TENANT_APPS = ["django.contrib.contenttypes"]
TENANT_MODEL, TENANT_DOMAIN_MODEL = "tenants.Client", "tenants.Domain"
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
DATABASES["default"]["ENGINE"] = "django_tenants.postgresql_backend"
