"""What the rest of the package knows of a workflow in another system's format, without importing its interpreter."""

from __future__ import annotations

from typing import Any

from subflows.core.context import Context


class Interpreted:
    """A file in another system's format that is run as it is, and not translated to a `Graph`."""

    name: str
    description: str
    is_agent: bool
    """It takes a prompt, and gives a reply."""

    @property
    def definition(self) -> dict[str, Any]:
        """All that a store needs to run it again, with `nodes` and `edges` to draw."""
        raise NotImplementedError

    async def __call__(self, ctx: Context, input: Any = None) -> Any:
        raise NotImplementedError

    def reply_in(self, result: Any) -> str:
        """What it says to a person or a model."""
        raise NotImplementedError
