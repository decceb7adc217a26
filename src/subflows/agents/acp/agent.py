"""A coding agent that speaks the Agent Client Protocol, as a profile's runner. Needs the extra `acp`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from subflows.core.errors import UsageError, how_to_install, unknown
from subflows.models.protocol import Reply, Request
from subflows.tools.commands.programs import Program

if TYPE_CHECKING:
    from subflows.agents.acp.conversations import Conversation

KINDS = ("read", "edit", "delete", "move", "search", "execute", "think", "fetch", "switch_mode", "other")


class ACPAgent:
    """For `Profile(name, runner=...)`. Each job starts the program anew, in its workspace or worktree.

    Args:
        command: The program.
        args: Its arguments.
        env: Its environment, beyond a few basics such as `PATH`, `HOME` and your proxy. It inherits none of your keys.
        allow: The kinds of action that need no approval, such as `"read"` and `"edit"`, on the paths that the file
            tools could read or write. This is no sandbox: the program decides what it asks about, and can do whatever
            your account can.
        auth: The id of one of the agent's ways to sign in. Without it, only a way that needs no person is used, such
            as a key in `env`, and only if the agent asks.
    """

    def __init__(
        self,
        command: str | os.PathLike[str],
        args: Sequence[str | os.PathLike[str]] = (),
        *,
        env: Mapping[str, str] | None = None,
        allow: Iterable[str] = (),
        auth: str | None = None,
    ) -> None:
        if not find_spec("acp"):
            raise UsageError(f"ACPAgent needs the protocol's SDK. {how_to_install('acp')}")
        if not isinstance(args, list | tuple):
            raise UsageError("an ACPAgent's args must be a list of strings.")
        if not isinstance(auth, str | None):
            raise UsageError(f"auth must be the id of one of the agent's ways to sign in; got {type(auth).__name__}.")
        self._auth = auth
        self._program = Program([command, *args], env, network=True)
        self._allow = frozenset([allow] if isinstance(allow, str) else allow)
        for kind in self._allow.difference(KINDS):
            raise unknown("kind of action", kind, KINDS)
        self.identity = self._program.identity

    def __repr__(self) -> str:
        return f"ACPAgent({self._program.name!r})"

    async def __call__(self, request: Request) -> Reply:
        """One turn with no job behind it, for a runner of your own. What `allow` does not cover is refused."""
        async with contextlib.aclosing(conversation_with(self)) as conversation:
            return await conversation.reply(request)


def conversation_with(agent: ACPAgent) -> Conversation:
    from subflows.agents.acp.conversations import Conversation

    return Conversation(agent._program, agent._allow, agent._auth)  # noqa: SLF001 - public, they'd be a promise
