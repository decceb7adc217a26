"""Messages for agents that are still at work: whom one reaches, and why another is refused."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from subflows.core.details import AgentDetails
from subflows.core.errors import UsageError
from subflows.core.jobs.paths import fits
from subflows.core.jobs.tree import Job, Run
from subflows.core.kinds import KINDS
from subflows.core.rows import JobRow

MAX_MESSAGE = 1_000_000
"""Characters."""

_NAMED = 3
_GLOBS = ""  # no job has this path


class SentMessage(NamedTuple):
    number: int
    """No other message of its run has it."""
    pattern: str
    text: str
    is_from_model: bool
    cancels: bool = False
    """It has no text, and asks for the job with this very path to be cancelled."""


class Addressee(NamedTuple):
    """A job, in memory or in a store."""

    path: str
    refusal: str | None
    """Why it takes no message, if so."""
    is_by_model: bool

    @staticmethod
    def of_row(row: JobRow) -> Addressee:
        refusal, details = None, AgentDetails.of(row)
        if row.status not in ("queued", "running"):
            refusal = f"it has settled as {row.status}"
        elif not KINDS[row.kind].calls_model:
            refusal = NO_AGENT
        elif not details.takes_messages:
            refusal = ONE_TURN
        return Addressee(row.path, refusal, details.is_by_model)


NO_AGENT = "it is not an agent"
BY_A_PERSON = "cancelled from the inspector"
ONE_TURN = "its runner takes only one turn"
_HOSTS_OWN = "it belongs to a workflow that the host wrote"


class Recipient(Job):
    """A kind of job that takes messages."""

    __slots__ = ()

    def refuses_messages(self) -> str | None:
        """Why a message can't reach it now, if so."""
        raise NotImplementedError

    @property
    def takes_messages(self) -> bool:
        """Whether it would ever read one."""
        raise NotImplementedError

    @property
    def is_by_model(self) -> bool:
        return self.parent is not None and self.parent.authorship.holds_model_code


class Inboxes(dict[str, list[SentMessage]]):
    """Every message of a run, read or not, by its path. Those to a glob stand for later agents too, and share a key."""

    def put(self, message: SentMessage, paths: Collection[str]) -> None:
        key = _GLOBS if _stands(message, paths) else message.pattern
        self.setdefault(key, []).append(message)

    def of(self, job: Job) -> list[SentMessage]:
        """Oldest first."""
        own = self.get(job.path, [])
        if _GLOBS not in self or not isinstance(job, Recipient) or not job.takes_messages:
            return own
        allowed = (each for each in self[_GLOBS] if job.is_by_model or not each.is_from_model)
        return sorted([*own, *(each for each in allowed if fits(job.path, each.pattern))])


def _stands(message: SentMessage, paths: Collection[str]) -> bool:
    """Whether it is to a glob. A job's own path is none, whatever signs it has."""
    return is_glob(message.pattern) and message.pattern not in paths


def _addressee(job: Job) -> Addressee:
    if isinstance(job, Recipient):
        return Addressee(job.path, job.refuses_messages(), job.is_by_model)
    return Addressee(job.path, NO_AGENT, False)


def check_message(pattern: object, text: object) -> None:
    if not isinstance(pattern, str) or not pattern:
        raise UsageError(f"name the agent by its path, or several by a glob such as 'review/*'; got {pattern!r:.100}.")
    if not isinstance(text, str) or not text.strip():
        raise UsageError(f"a message must be non-empty text; got {text!r:.100}.")
    if len(text) > MAX_MESSAGE:
        raise UsageError(f"a message can have {MAX_MESSAGE:,} characters; got {len(text):,}.")


def is_glob(pattern: str) -> bool:
    return any(sign in pattern for sign in "*?[")


def _fitting(paths: Collection[str], pattern: str) -> list[str]:
    """A plain path is looked up, however many jobs there are."""
    if not is_glob(pattern):
        return [pattern] if pattern in paths else []
    return [path for path in paths if fits(path, pattern)]


def choose(id: str, message: SentMessage, fitting: Iterable[Addressee]) -> list[str]:
    """The paths that the message reaches, of the jobs that fit its pattern.

    Raises if there are none, unless it is to a glob and has been turned away by no agent that is at work.
    """
    found = list(fitting)
    found = [each for each in found if each.path == message.pattern] or found
    reached, refusals = [], []
    may_wait = _stands(message, [each.path for each in found])
    for path, refusal, is_by_model in found:
        if refusal is None and message.is_from_model and not is_by_model:
            refusal = _HOSTS_OWN
        if refusal in (_HOSTS_OWN, ONE_TURN):
            may_wait = False
        if refusal is None:
            reached.append(path)
        else:
            refusals.append(f"{path!r}: {refusal}")
    if reached or may_wait:
        return reached
    if not refusals:
        raise UsageError(f"{id} has no unsettled job that fits {message.pattern!r}. Look at its jobs for the paths.")
    more = f"; and {len(refusals) - _NAMED:,} more" if len(refusals) > _NAMED else ""
    raise UsageError(f"the message reached no agent of {id}. {'; '.join(refusals[:_NAMED])}{more}.")


def deliver(run: Run, message: SentMessage) -> list[str]:
    """Put the message where each agent that it reaches will read it. Raises as `choose` does."""
    if message.cancels:
        job = run.jobs.get(message.pattern)
        if job is None or job.ending is not None:
            raise UsageError(f"job {message.pattern!r} of {run.id} has settled already.")
        job.cancel(BY_A_PERSON)
        return [job.path]
    jobs = [run.jobs[path] for path in _fitting(run.jobs, message.pattern)]
    fitting = list(map(_addressee, jobs))
    if run.replay is not None:  # a resumed workflow may not have got back to them yet
        rows = [run.replay.latest_row(path) for path in _fitting(run.replay.rows, message.pattern)]
        fitting += [Addressee.of_row(row) for row in rows if row is not None and row.attempt]
    reached = choose(run.id, message, fitting)
    run.local(Inboxes).put(message, reached)
    return reached


def has_ended(id: str, status: str) -> UsageError:
    return UsageError(f"{id} has ended as {status}, so all its jobs have settled and none can take a message.")
