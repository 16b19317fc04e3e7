"""The form that overrides a policy. It shows the new schedule first, and saves only what it has shown."""

from typing import Any

from django.contrib import messages
from django.contrib.admin import AdminSite
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect

from celery_retrykit.capture import digest
from celery_retrykit.operations import activity
from celery_retrykit.operations.controls import overrides
from celery_retrykit.operations.controls.fields import (
    as_typed,
    in_words_replaced,
    in_words_until,
    typed_until,
    warnings_about,
)
from celery_retrykit.policy import changes
from celery_retrykit.policy.describe import explain
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.control_cache import Override
from django_retrykit.admin import pages


def view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request, "override")
    runtime, name, form = pages.runtime_with_tasks(), request.GET.get("name", ""), request.POST
    try:
        current = overrides.stored(runtime, name)
        values = changes.values_of(overrides.beneath(runtime, name, overrides.in_force(runtime)))
    except PolicyError as error:
        if not (len(name) <= 255 and (current := overrides.stored(runtime, name))):
            raise Http404(str(error)) from None
        values = {}  # it can still be cleared
    typed = changes.as_text(current.changes) if current and current.is_on else {}
    values = dict.fromkeys(typed) | values
    state = digest(repr(current))
    context: dict[str, Any] = {}
    if current and current.is_on:
        context = {
            "until": as_typed(current),
            "reason": current.reason,
            "replaces": in_words_replaced(current),
        }
    if request.method == "POST":
        context |= {"until": form.get("until", ""), "reason": form.get("reason", "")}
        typed = {path: text for path in values if (text := form.get(path, "").strip())}
        try:
            if done := _act(
                request, runtime, name, current, typed, form.get("seen", state) == state, context
            ):
                messages.success(request, done)
                return HttpResponseRedirect(pages.address(site, "policies"))
        except PolicyError as error:
            context["error"] = str(error)
    return pages.page(
        site,
        request,
        "override",
        f"Override {name}",
        "policies",
        current=current if current and current.is_on else None,
        fields=[(path, changes.in_text(path, value), typed.get(path, "")) for path, value in values.items()],
        seen=state,
        actions=activity.latest(runtime, digest(name)),
        own_address=request.get_full_path(),
        **context,
    )


def _act(
    request: HttpRequest,
    runtime: Runtime,
    name: str,
    current: Override | None,
    typed: dict[str, str],
    is_seen: bool,
    context: dict[str, Any],
) -> str | None:
    """What was done, if anything."""
    form, by, is_clear = request.POST, pages.person(request), "clear" in request.POST
    done = f"The policy of {name} is {'as in the settings' if is_clear else 'overridden'} from now on."
    if is_clear and is_seen and (current is None or overrides.clear(runtime, current, by)):
        return done
    if not is_clear:
        reason, until = form.get("reason", ""), typed_until(form.get("until", ""))
        effect = overrides.planned(runtime, name, changes.from_text(typed), until, reason, by)
        assert effect.policy
        context |= {"effect": effect, "words": explain(effect.policy), "shown": digest(repr(typed), until)}
        context |= {"lasts": in_words_until(effect.override), "troubles": warnings_about(until)}
        if is_seen and ("save" not in form or form.get("shown") != context["shown"]):
            return None
        if (
            is_seen
            and effect.override.revision == (current.revision if current else 0)
            and overrides.put(runtime, effect)
        ):
            pages.log_other(request, f"Policy {name}", "Overridden.")
            return done
    last, now = activity.latest(runtime, digest(name), 1), overrides.stored(runtime, name)
    is_as_wanted = now is None if is_clear else now and now.changes == effect.override.changes
    if is_as_wanted and any(each.by == by for each in last):  # a double click
        return done
    who = "".join(f" {activity.by_whom(each.by)}" for each in last)
    raise PolicyError(
        f"Not saved: since you opened this form, the override was changed{who}. Look again, and then save."
    )
