"""Every private part of Celery and kombu that retrykit uses. A failure here names what a new release moved."""

import inspect

import pytest
from celery import _state
from celery.app import trace
from celery.backends.base import Backend
from celery.concurrency import asynpool, prefork
from celery.worker import control, loops, request, state, strategy
from celery.worker.consumer import consumer, tasks
from kombu.transport import redis, virtual

USES = [
    # task/base.py and worker/tracer.py
    (trace.fast_trace_task, "tasks[task].__trace__("),
    (trace.fast_trace_task, "(1, R, T) if I"),
    (consumer.Consumer.update_strategies, "task.__trace__ = build_tracer("),
    (trace.build_tracer, "task_has_custom(task, '__call__')"),
    (trace.TraceInfo, "self.retval = retval"),
    (trace.TraceInfo.handle_failure, "mark_as_failure("),
    # worker/outages.py
    (trace.build_tracer, "mark_as_done("),
    (Backend.mark_as_failure, "self._call_task_errbacks("),
    (Backend.mark_as_done, "self.store_result("),
    # settings.py and jobs/publisher.py
    (_state, "get_current_app = "),
    (redis.Channel._put, "self.conn_or_acquire()"),
    # worker/request.py
    (strategy.default, "symbol_by_name(task.Request)"),
    (strategy.default, "headers=headers"),
    (request.Request.__init__, "'properties': properties"),
    (request.Request.revoked, "self.maybe_expire()"),
    (request.Request, "def _context(self)"),
    (request.create_request_cls, "self.on_failure(retval, return_ok=True)"),
    (request.Request.cancel, "self._announce_cancelled("),
    (request.Request._announce_cancelled, "self._already_cancelled = True"),
    (state, "should_terminate = None"),
    # worker/running_jobs.py
    (consumer.Consumer.on_close, "self.pool.flush()"),
    (prefork.TaskPool.on_start, "self._pool = "),
    (asynpool.AsynPool.flush, "self._cache.values()"),
    # worker/strays.py
    *(
        (consumer.Consumer.create_task_handler, f"self.on_{name}")
        for name in ("unknown_task", "unknown_message", "invalid_task", "decode_error")
    ),
    (tasks.Tasks.start, "on_decode_error=c.on_decode_error"),
    (loops.asynloop, "obj.create_task_handler()"),
    (loops.synloop, "obj.create_task_handler()"),
    # worker/revokes.py
    (control, "def revoke(state, task_id"),
    (control, "def terminate(state, signal, task_id"),
    # worker/redis_fetch.py
    (redis.MultiChannelPoller._register_BRPOP, "channel._brpop_start()"),
    (redis.MultiChannelPoller.on_readable, "chan.handlers[type]()"),
    (redis.Channel._brpop_start, "self._queue_cycle.consume("),
    (redis.Channel._brpop_start, "self._q_for_pri(queue, pri)"),
    (redis.Channel._brpop_start, "self._in_poll = self.client.connection"),
    (redis.Channel._brpop_read, "self.connection._deliver("),
    (redis.QoS.append, "dumps([message._raw, EX, RK])"),
    (virtual.Channel.basic_consume, "self.qos.append(message, message.delivery_tag)"),
    # worker/redis_custody.py
    (virtual.QoS.__init__, "self._delivered = "),
    (virtual.QoS.__init__, "self._quick_ack = self._dirty.add"),
    (virtual.QoS.restore_unacked_once, "self.restore_unacked()"),
    (redis.QoS, "def restore_by_tag(self, tag"),
]


@pytest.mark.parametrize(("where", "text"), USES, ids=[text for _, text in USES])
def test_it_is_still_there(where, text):
    assert text in inspect.getsource(where)


def test_the_tracers_answer_has_its_shape():
    assert trace.trace_ok_t._fields == ("retval", "info", "runtime", "retstr")
