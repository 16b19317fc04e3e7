"""Sentry and OpenTelemetry in a worker, reporting to the ledger."""

import sentry_sdk
from celery import signals
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport

from tests.support import ledger


class Spans(SpanProcessor):
    def on_end(self, span):
        if task_id := span.attributes.get("messaging.message.id"):
            ledger.write(f"{task_id}.spans", name=span.name, trace=span.context.trace_id)


class Events(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            errors = event.get("exception", {}).get("values", [])
            frames = [frame["function"] for error in errors for frame in error["stacktrace"]["frames"]]
            task_id = event.get("tags", {}).get("celery_task_id") or repr(event.get("logentry"))
            ledger.write("sentry", task_id=task_id, errors=[error["type"] for error in errors], frames=frames)


sentry_sdk.init("http://key@127.0.0.1:1/1", transport=Events, integrations=[CeleryIntegration()])


@signals.worker_process_init.connect
def instrument(**_):
    provider = TracerProvider()
    provider.add_span_processor(Spans())
    trace.set_tracer_provider(provider)
    CeleryInstrumentor().instrument()
