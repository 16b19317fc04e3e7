"""In sentences: what a requeue or a discard does to the rest of a workflow, and what has happened to it already."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice

from celery_retrykit.jobs import chords
from celery_retrykit.messages.canvas import Stamp, chords_ahead
from celery_retrykit.messages.envelope import UnreadableMessage
from celery_retrykit.operations.requeue.actions import ONE_BY_ONE, REQUEUEABLE
from celery_retrykit.operations.workflows.members import Member, Members, failed_member
from celery_retrykit.outages.reporting import unless_down
from celery_retrykit.policy.decision import Reason
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Row, Status
from celery_retrykit.stores.outlines import COLLECTOR, Part, Step, steps_in, tasks_in
from celery_retrykit.text import count_of

_MOST_NAMED = 4
#: Of many rows, so many are looked at, and so many of their workflows.
MOST_ROWS, _MOST_WORKFLOWS = 1000, 20
#: A job that ends for one of these reasons is not reported to Celery.
_UNREPORTED = (Reason.LOST, Reason.UNROUTABLE, Reason.UNKNOWN_TASK, Reason.NEVER_RAN)


class Consequences:
    """Of acting on one job of a workflow or, with `chosen`, on several."""

    def __init__(self, members: Members, chosen: Sequence[Member] = (), may_be_more: bool = False) -> None:
        self.members, self.runtime, self.this = members, members.runtime, members.this
        self.chosen, self.may_be_more = chosen or [self.this], may_be_more
        self._own_steps: dict[str, None] = {}
        self._after_chords: dict[str, None] = {}
        for outline in filter(None, (each.outline for each in self.chosen)):
            own, *others = _later(outline.parts)
            self._own_steps |= dict.fromkeys([*tasks_in(own), *outline.on_success])
            self._after_chords |= dict.fromkeys(tasks_in([part for parts in others for part in parts]))
        self._later = _listed([*self._own_steps, *self._after_chords])

    def of_each_action(self) -> list[str]:
        """Of whatever a person can do to the job now."""
        state = self.this.row.state if self.this.row else None
        verbs = [
            verb for verb, states in (("requeue", REQUEUEABLE), ("discard", ONE_BY_ONE)) if state in states
        ]
        is_pending = self.this.state in ("unsent", "queued", "waiting", "held")
        return list(filter(None, map(self.of, verbs or (["cancel"] if is_pending else []))))

    def before(self, verb: str) -> list[str]:
        """For a confirmation."""
        return list(filter(None, [self.of(verb), *self.so_far()]))

    def of(self, verb: str) -> str:
        """`verb` is requeue, discard, cancel or stop."""
        if all(each.never_ran for each in self.chosen):
            return "This step never got its arguments, so it cannot be requeued." if verb == "requeue" else ""
        if not self._later:
            return ""
        if verb == "requeue":
            return self._of_a_requeue()
        if all(each.state == Status.RECOVERED for each in self.chosen):
            return "A discard changes nothing for the workflow, since a recovery has answered for the job."
        if verb == "cancel":
            return f"After a cancel, the workflow does not reach {self._later} unless the job is requeued."
        is_held = any(each.row and each.row.holds_chord for each in self.chosen)
        if self._is_sent:
            return f"The chord has finished already, and a {verb} does not change that."
        sentence = f"After a {verb}, the workflow never reaches {self._later}."
        if is_held and (
            errbacks := _listed(name for name, is_called in self._chord_errbacks if not is_called)
        ):
            return f"{sentence} The chord fails, which calls {errbacks}."
        return sentence

    def _of_a_requeue(self) -> str:
        own, after = _listed(self._own_steps), _listed(self._after_chords)
        if all(each.state == Status.RECOVERED for each in self.chosen):
            again = f"goes on with {own}, which may then run twice" if own else "runs no other step again"
            return f"A recovery has answered for the job. A requeue that succeeds {again}."
        start, rows = "A requeue that succeeds", [each.row for each in self.chosen if each.row]
        but = f"{start} goes on with {own}, but" if own else start
        if after and self._is_sent:
            return f"{but} does not run {after} again, since the chord has finished already."
        if after and not (chords.is_kept(self.runtime) or all(row.holds_chord for row in rows)):
            return f"{but} does not reach {after}. In this project, only hold_chord keeps a chord open."
        if self._progress[:1] == [None] and self._chords[0].size is None:
            return (
                f"{but} may not reach {after}. There is no record of the chord, which may be from before an "
                "upgrade. It can finish only if hold_chord has held it, and the other results have not expired."
            )
        reached, blocked = self._up_to_an_obstacle()
        if blocked:
            but = f"{start} goes on with {reached}, but" if reached else start
            return f"{but} does not reach {blocked}, since the chord cannot finish."
        steps = f"{own}, and then with {after}" if own and after else self._later
        when = ", once every member of the chord has succeeded" if after else ""
        if len(self._progress) == 1 and (chord := self._progress[0]) and chord.size:
            when += f" ({chord.succeeded:,} of {chord.size:,} so far)"
        return f"{start} goes on with {steps}{when}. No finished job runs again."

    def _up_to_an_obstacle(self) -> tuple[str, str]:
        """The tasks before the first chord that cannot finish, and those after it."""
        own, *bodies = _later(self.this.outline.parts) if self.this.outline else [[]]
        never_ran = {key for key, each in self.members.by_key.items() if each.never_ran}
        for index, body in enumerate(bodies):
            has_a_row = any(step.key in never_ran for step in steps_in(body))
            if has_a_row or any(each and each.obstacle for each in self._progress[index : index + 1]):
                before, after = chain(own, *bodies[:index]), chain(*bodies[index:])
                return _listed(tasks_in(list(before))), _listed(tasks_in(list(after)))
        return "", ""

    def so_far(self) -> list[str]:
        """What a person should know before acting."""
        return [*self._obstacles, *self._errbacks(), *self._recoveries(), *self._other_failures()]

    @cached_property
    def failed(self) -> int:
        """How many jobs of the workflow have failed and can be requeued."""
        return self.members.rows_with(Status.FAILED).total() - len(self.members.never_ran)

    @property
    def are_others_failed(self) -> bool:
        return self.failed > (self.this.state == Status.FAILED)

    def _other_failures(self) -> Iterator[str]:
        chosen = (each.row for each in self.chosen if each.row and not each.never_ran)
        own = Counter(
            row.task_name for row in (*chosen, *self.members.never_ran) if row.status == Status.FAILED
        )
        if (others := self.members.rows_with(Status.FAILED) - own) and not self.may_be_more:
            has = "has" if others.total() == 1 else "have"
            yield f"{count_of(others.total(), 'other job')} of this workflow {has} failed: {_listed(others)}."

    def _recoveries(self) -> Iterator[str]:
        if recovered := self.members.rows_with(Status.RECOVERED):
            jobs = f"{count_of(recovered.total())} of {_listed(recovered)}"
            yield f"A recovery has already run for {jobs}."

    def _errbacks(self) -> Iterator[str]:
        called: dict[str, bool | None] = {}
        rows = (each for each in (*self.members.by_key.values(), *self.chosen) if each.row and each.outline)
        for name, is_called in (
            *(pair for each in rows for pair in _own_errbacks(each)),
            *self._chord_errbacks,
        ):
            if is_called is not False:
                called[name] = called.get(name) or is_called
        for name, is_certain in called.items():
            has = "has already been" if is_certain else "may already have been"
            yield f"The errback {name} {has} called. A requeue does not undo that."

    @cached_property
    def _chord_errbacks(self) -> list[tuple[str, bool | None]]:
        """Each with whether it has been called, or None if that is not known."""
        each_chord = self.this.outline.on_error[1:] if self.this.outline else []
        has_failed = any(
            _was_reported(each.row) is not False for each in self.members.by_key.values() if each.row
        )
        unknown = None if has_failed or self.members.never_ran else False
        known = {index: each.is_reported for index, each in enumerate(self._progress) if each}
        if known.get(0) is False:  # a chord with no record can only have heard of a failure through that one
            unknown = False
        return [(name, known.get(index, unknown)) for index, names in enumerate(each_chord) for name in names]

    @cached_property
    def _obstacles(self) -> list[str]:
        reasons = [each.obstacle for each in self._progress if each and each.obstacle] or [
            row.exception_message for row in self.members.never_ran if not self.members.has_begun(row)
        ]
        return [f"The workflow cannot finish. {self.this.job.redactor.text(why)}" for why in reasons[:1]]

    @property
    def _is_sent(self) -> bool:
        return any(each and each.is_sent for each in self._progress[:1])

    @cached_property
    def _chords(self) -> list[Stamp]:
        """Those that wait for this job, the nearest first."""
        if self.this.row and self._after_chords:
            with suppress(UnreadableMessage):
                envelope = self.runtime.codec.load(self.runtime.need_failures().message(self.this.row.job_id))
                # Of a pickle, only the headers can be read here.
                own = [Stamp(str(group_id))] if (group_id := envelope.headers.get("group")) else []
                return [Stamp.of(*each) for each in chords_ahead(envelope, False)] or own
        return []

    @cached_property
    def _progress(self) -> list[chords.Progress | None]:
        with unless_down("Cannot read how far a chord has come"):
            return [chords.progress(self.runtime, each.group_id) for each in self._chords]
        return []


def of_job(runtime: Runtime, verb: str, this: Member | None) -> list[str]:
    return Consequences(Members(runtime, this)).before(verb) if this and this.outline else []


def of_rows(runtime: Runtime, verb: str, rows: Iterable[Row]) -> list[str]:
    """For a confirmation. A sentence that is true of several workflows is given once."""
    workflows, looked_at = defaultdict[str, list[Member]](list), list(islice(rows, MOST_ROWS + 1))
    for member in (failed_member(runtime, row) for row in looked_at[:MOST_ROWS]):
        if member.outline or member.never_ran:
            workflows[member.workflow].append(member)
    is_cut, said = len(looked_at) > MOST_ROWS, Counter[str]()
    most = _MOST_WORKFLOWS if runtime.database else 1  # Redis has to read every row to find a workflow's
    for chosen in islice(workflows.values(), most):
        said.update(Consequences(Members(runtime, chosen[0]), chosen, is_cut).before(verb))
    rest = list(workflows.values())[most:]
    called = [
        {name for each in chosen for name, is_called in _own_errbacks(each) if is_called} for chosen in rest
    ]
    sentences = [
        text if len(workflows) == 1 else f"In {count_of(n, 'workflow')}: {text}" for text, n in said.items()
    ]
    if rest:
        names = _listed(sorted(set().union(*called)))
        sentences.append(f"The jobs are in {count_of(len(rest), 'more workflow')}, of which less is checked.")
        if names:
            sentences.append(
                f"In {sum(map(bool, called)):,} of those, an errback has already been called: {names}."
            )
    if is_cut and workflows:
        sentences.append(f"Only the workflows of the newest {MOST_ROWS:,} jobs were looked at.")
    return sentences


def _own_errbacks(member: Member) -> list[tuple[str, bool | None]]:
    if not (member.row and member.outline):
        return []
    return [(name, _was_reported(member.row)) for name in member.outline.on_error[0]]


def _was_reported(row: Row) -> bool | None:
    """Whether Celery was ever told that the job had failed, and so called its errbacks. None if that is not known."""
    following = [each["event"] for each in row.history[1:]] + [""]
    reasons = {
        each.get("reason")
        for each, then in zip(row.history, following, strict=False)
        if each["event"] == "gave_up" and then != Status.RECOVERED and each.get("reason") not in _UNREPORTED
    }
    if row.holds_chord or not reasons:
        return False
    return None if reasons == {Reason.CRASHED} else True


def _later(parts: list[Part]) -> list[list[Part]]:
    """Of an outline: what follows the job in its own chain, and then what follows each group that it is in."""
    inside = [] if isinstance(parts[0], Step) else parts[0].members[:1]
    return [*(each for member in inside for each in _later(member)), parts[1:]]


def _listed(names: Iterable[str]) -> str:
    """Such as 'ship, email and total'."""
    names = [name for name in dict.fromkeys(names) if name != COLLECTOR]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED - 1 :] = [f"{len(names) - _MOST_NAMED + 1} more tasks"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
