"""The workflow on a job's page: its drawing, its sentences, and the button that requeues its failed jobs."""

from typing import Any

from django.contrib.admin import AdminSite
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.utils.http import urlencode

from celery_retrykit.operations.workflows.consequences import Consequences
from celery_retrykit.operations.workflows.drawing import Drawing, jobs_in
from celery_retrykit.operations.workflows.members import Member, Members
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.failures import Status
from django_retrykit.admin import pages
from django_retrykit.models import FailedJob


def section(site: AdminSite, this: Member) -> dict[str, Any] | None:
    """For parts/workflow.html. None if the job stands alone."""
    members = Members(get_runtime(), this)
    if not (drawing := Drawing(members)).is_worth_showing:
        return None
    consequences = Consequences(members)
    known = [box.member for box in jobs_in(drawing.boxes) if box.member]
    rows = FailedJob.objects.filter(job_id__in=[each.row.job_id for each in known if each.row]).order_by()
    keys = dict(rows.values_list("job_id", "pk"))
    for box in jobs_in(drawing.boxes):
        if not box.member or box.is_this:
            continue
        if box.member.row and box.member.row.job_id in keys:
            box.address = pages.address(site, "change", keys[box.member.row.job_id])
        elif box.member.is_tracked:
            box.address = pages.address(site, "tracked_job", box.member.key)
    failed = urlencode({"status__exact": Status.FAILED, "workflow": members.key})
    # Django carries an action out only if a row is selected, even when the action is for a whole filter.
    action = urlencode({"action": "requeue", "select_across": "1", ACTION_CHECKBOX_NAME: "0"})
    return {
        "drawing": drawing,
        "so_far": consequences.so_far(),
        "if_you_act": consequences.of_each_action(),
        "failed": consequences.failed if consequences.are_others_failed else 0,
        "failed_address": f"{pages.address(site, 'changelist')}?{failed}",
        "requeue_address": f"{pages.address(site, 'confirm')}?{failed}&{action}",
    }
