"""Claude signs its thinking together with all that came before it, and refuses a block once any of that has changed.

A resumed or compacted conversation changes it. So each reply that has thinking is marked with a digest of what its
request held, and a later request leaves out the thinking whose mark no longer fits.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence

from subflows.models.protocol import Message, Reply

THINKING = "thinking_blocks"
"""On an assistant message: Claude's signed blocks, under litellm's name for them."""
BOUND_TO = "bound_to"
"""On an assistant message: the digest of what came before its thinking. It is never sent."""


class BoundThinking:
    """One request's messages, without the thinking that was signed for another beginning.

    `opening` is JSON for what is sent before the messages: the system prompt and the tools. Thinking with no mark,
    which an older version stored, can't be checked and is left out too.
    """

    def __init__(self, opening: object, messages: Sequence[Message]) -> None:
        self.messages: list[Message] = []
        self._hash = hashlib.sha256()
        self._unhashed = [opening]  # a conversation with no thinking is never hashed
        for message in messages:
            if THINKING in message or BOUND_TO in message:
                is_valid = message.get(BOUND_TO) == self._digest()
                left_out = (BOUND_TO,) if is_valid else (BOUND_TO, THINKING)
                message = {field: value for field, value in message.items() if field not in left_out}
            self.messages.append(message)
            self._unhashed.append(message)

    def mark(self, reply: Reply) -> None:
        """Note on the request's reply what its thinking is bound to."""
        if reply.extra and reply.extra.get(THINKING):
            reply.extra = {**reply.extra, BOUND_TO: self._digest()}

    def _digest(self) -> str:
        for part in self._unhashed:
            self._hash.update(json.dumps(part, sort_keys=True).encode())
        self._unhashed.clear()
        return self._hash.hexdigest()[:32]
