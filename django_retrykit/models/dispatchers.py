"""The list of live dispatchers, from which the leader is elected."""

from django.db import models

from django_retrykit.models.quiet import QuietModel


class LiveDispatcher(QuietModel):
    """A stores.dispatchers.Dispatcher. Its times are seconds since the epoch, by the database's clock."""

    name = models.CharField(max_length=32, primary_key=True)
    #: The `suffix` of its scope.
    environment = models.CharField(max_length=16, blank=True)
    tasks = models.CharField(max_length=32)
    is_worker = models.BooleanField()
    queues = models.JSONField()
    #: A worker's stores.worker_status.WorkerStatus.
    status = models.JSONField(null=True)
    since = models.FloatField()
    expires = models.FloatField()

    class Meta:
        default_permissions = ()
