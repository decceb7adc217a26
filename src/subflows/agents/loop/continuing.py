"""`resume=`: finding an earlier conversation, and the model that may see it again."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from subflows.agents.conversation import conversations
from subflows.agents.loop.agent import Agent
from subflows.agents.overrides import InForce
from subflows.agents.registry import Registry
from subflows.agents.settings import Settings
from subflows.agents.store_reads import StoreReads
from subflows.core.details import AgentDetails
from subflows.core.errors import UsageError
from subflows.core.jobs.quotas import Author
from subflows.core.jobs.tree import Flow, Run
from subflows.core.rows import JobRow
from subflows.core.sessions.state import SessionRun, session_of
from subflows.models.client.endpoints import Endpoint
from subflows.models.protocol import Message


@dataclass(frozen=True, slots=True)
class EarlierConversation:
    row: JobRow
    agent: Agent | None
    """The job itself, if this session still has it."""

    @property
    def history(self) -> list[Message]:
        return conversations.continued(self.row.details.messages or ())

    def settings(self, flow: Flow, registry: Registry, keeps_model: bool) -> Settings:
        """Those of the earlier agent, without its tools. Raises if it `keeps_model`, and that is not allowed."""
        row, earlier = self.row, AgentDetails.of(self.row)
        if self.agent is not None:
            settings = dataclasses.replace(
                self.agent.assignment.settings,
                system=earlier.system,
                tools={},
                sampling=None,
                max_turns=None,
                on_limit="fail",
                validate=None,
            )
            is_offered = _is_offered(flow, registry, settings.real_model or settings.model)
            if keeps_model and not is_offered and not _may_inherit_model(flow, self.agent):
                raise self._not_offered()
            return settings
        model = earlier.model if keeps_model else None
        changes = registry.changes(earlier.system, model, earlier.reasoning, None)
        settings = dataclasses.replace(registry.default, **changes)
        is_confined = any(each.confined for each in flow.lineage())
        if keeps_model and is_confined and not _is_offered(flow, registry, settings.model):
            raise self._not_offered()
        if keeps_model and self._would_leak_to(settings):
            raise UsageError(
                f"job {row.path!r} talked to {earlier.private_model or 'a model'} on a server of your choosing, whose "
                "address is not stored. Give that model as `model`, or to the session or a profile."
            )
        return settings

    def _not_offered(self) -> UsageError:
        return UsageError(
            f"job {self.row.path!r} talked to a model that is not offered to scripts. "
            "Give `model` or `profile` too, to continue it on one that is."
        )

    def _would_leak_to(self, settings: Settings) -> bool:
        """Whether only a name leads from a private model to a public one. A session's other model is its own choice."""
        private_name, target = AgentDetails.of(self.row).private_model, settings.model.traits
        if private_name is None or target.own_server or target.stands_in:
            return False
        return _without_provider(private_name) == _without_provider(target.name or "")


def _is_offered(flow: Flow, registry: Registry, model: Endpoint) -> bool:
    return registry.offers_model(model) or flow.run.local(InForce).has_model(model)


def _without_provider(name: str) -> str:
    return name.strip().rpartition("/")[2]


def find_conversation(flow: Flow, id: object, reads: StoreReads) -> EarlierConversation:
    """Raises `UsageError` unless `id` names a settled agent of this session, or of its owner's stored runs."""
    session = session_of(flow.run)
    run_id, _, path = id.partition(":") if isinstance(id, str) else ("", "", "")
    job = run.jobs.get(path) if isinstance(run := session.runs.get(run_id), Run) else None
    agent = job if isinstance(job, Agent) else None
    row = None if agent is None else _row_of(agent, reads)
    # Another session may have resumed a run that ended here.
    may_be_outdated = agent is None or (agent.status != "completed" and agent.run.done.is_set())
    sees_the_store = not any(each.confined for each in flow.lineage())  # a script sees only its own session's runs
    has_left = job is None and _has_left_memory(session.runs.get(run_id), path)
    if has_left and session.services.archive is None:
        raise UsageError(
            f"job {path!r} has left memory with its map's item. Continue it in the item, or give the session a store."
        )
    if has_left or (path and may_be_outdated and sees_the_store):
        stored = reads.job(run_id, path)
        if row is None or (stored is not None and stored.status == "completed"):
            agent, row = None, stored
    if row is None or not row.details.has_conversation:
        raise UsageError(f"unknown conversation {id!r}. `resume` takes the `id` of one of your agents' results.")
    if row.status in ("queued", "running"):
        raise UsageError(f"job {row.path!r} is not resumable: it has not settled. Check `result.resumable` first.")
    if not conversations.has_reply(row.details.messages or ()):
        raise UsageError(
            f"job {row.path!r} is not resumable: its model never answered. Check `result.resumable` first."
        )
    return EarlierConversation(row, agent)


def _row_of(agent: Agent, reads: StoreReads) -> JobRow | None:
    """`None` if only the store had its conversation, and that has been pruned."""
    if agent.conversation.row_id is None:
        return agent.row(0)
    return reads.conversation(agent.conversation.row_id)


def _has_left_memory(run: SessionRun | None, path: str) -> bool:
    return isinstance(run, Run) and run.has_path(path)


def _may_inherit_model(flow: Flow, earlier: Agent) -> bool:
    """Under a script, a model that was not offered stays with the host's own workflow that chose it."""
    around_earlier = set(earlier.parent.lineage())
    for each in flow.lineage():
        if each.confined:
            return each.authorship.author is Author.BOTH and earlier.parent is each
        if each in around_earlier:
            return True
    return True
