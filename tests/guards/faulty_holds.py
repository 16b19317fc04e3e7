"""For a worker: the first hold of each job goes wrong in the way that the job's arguments say."""

from celery import shared_task

from celery_retrykit import RetryTask
from celery_retrykit.execution import admission
from celery_retrykit.execution.executor import Executor
from celery_retrykit.execution.run import active_run
from celery_retrykit.guards.script import Script
from tests.support import ledger
from tests.support.needs import until

admit, take, to_parked, call_off = Executor.admit, Script.take, admission.to_parked, Script.call_off
late_commands = []


def held(key, fault):
    ledger.write(key)
    return "done"


POLICY = {"breaker": {"name": "held", "key": "key"}}
early = shared_task(name="held", base=RetryTask, acks_late=False, policy=POLICY)(held)
late = shared_task(name="held.late", base=RetryTask, policy=POLICY)(held)


def fault_is(*faults):
    """Each job has its fault once."""
    run = active_run.get()
    key, fault = run.job.arguments()[0] if run and run.job.task.name.startswith("held") else (None, None)
    if fault not in faults or ledger.read(f"{key}.fault"):
        return None
    ledger.write(f"{key}.fault")
    return fault


def counted_admit(executor):
    try:
        return admit(executor)
    finally:
        ledger.write(f"{executor.job.arguments()[0][0]}.admissions")


def faulty_take(script, steps):
    fault = steps[0].hold and fault_is("answer is late", "command is late", "command is repeated")
    if not fault:
        return take(script, steps)
    run = script.run

    def faulty_run(*command):
        if fault == "command is late":
            late_commands.append(lambda: run(*command))
        else:
            run(*command)
        if fault == "command is repeated":  # as the client does when its connection is reset
            return run(*command)
        raise TimeoutError("Timeout reading from socket")

    script.run = faulty_run
    try:
        return take(script, steps)
    finally:
        script.run = run


def overtaken_call_off(script, receipt):
    """A late command reaches Redis just after it was called off."""
    answer = call_off(script, receipt)
    while late_commands:
        late_commands.pop()()
    return answer


def faulty_to_parked(*arguments):
    if fault_is("bug"):
        raise TypeError("a bug")
    if fault_is("redis freezes"):
        key = active_run.get().job.arguments()[0][0]
        until(lambda: ledger.read(f"{key}.frozen"), 120)
    return to_parked(*arguments)


Executor.admit, admission.to_parked = counted_admit, faulty_to_parked
Script.take, Script.call_off = faulty_take, overtaken_call_off
