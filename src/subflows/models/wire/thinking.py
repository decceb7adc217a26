"""Claude's thinking, in whichever format a request is sent: its budget, and which past blocks may go back.

Claude signs its thinking together with all that came before it, and refuses a block once any of that has changed. A
resumed or compacted conversation changes it. So each reply that has thinking is marked with a digest of what its
request held, and a later request leaves out the thinking whose mark no longer fits.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence

from subflows.models.protocol import Message, Reply

THINKING = "thinking_blocks"
"""On an assistant message: Claude's signed blocks, under litellm's name for them."""
DETAILS = "reasoning_details"
"""On an assistant message: the same blocks, as a gateway carries them in the chat format."""
REASONING = ("reasoning_content", "reasoning")
"""On an assistant message or a delta: the two names that servers have for a model's unsigned reasoning."""
BOUND_TO = "bound_to"
"""On an assistant message: the digest of what came before its thinking. It is never sent."""

_LEAST_BUDGET = 1024


def fit_budget(wanted: int, cap: int | None, *, is_users_own: bool, began_without: bool) -> int:
    """The tokens that Claude may think for, or 0 if it can't think. They must leave room under the output cap.

    Args:
        is_users_own: The number is the user's, not one that stands for an effort. It is kept if it fits at all.
        began_without: The model is in the middle of using tools, and did not think when it began to.
    """
    if began_without or (cap and cap <= _LEAST_BUDGET):
        return 0
    if not cap or (is_users_own and wanted < cap):
        return wanted
    return min(wanted, max(_LEAST_BUDGET, cap * 3 // 4))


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
            if message.keys() & {THINKING, DETAILS, BOUND_TO}:
                self.messages.append(self._checked(message))
            else:
                self.messages.append(message)
                self._unhashed.append(message)

    def mark(self, reply: Reply) -> None:
        """Note on the request's reply what its thinking is bound to."""
        if reply.extra and (reply.extra.get(THINKING) or reply.extra.get(DETAILS)):
            reply.extra = {**reply.extra, BOUND_TO: self._digest()}

    def _checked(self, message: Message) -> Message:
        is_valid = message.get(BOUND_TO) == self._digest()
        message = _without(message, BOUND_TO)
        if not is_valid:
            message = _without(message, THINKING)
        if DETAILS not in message:
            self._unhashed.append(message)
            return message
        if is_valid:  # stored digests have a gateway's blocks under both names
            self._unhashed.append({**message, THINKING: message[DETAILS]})
            return _without(message, THINKING)
        self._unhashed.append(message)
        return _without(message, DETAILS, *REASONING)

    def _digest(self) -> str:
        for part in self._unhashed:
            self._hash.update(json.dumps(part, sort_keys=True).encode())
        self._unhashed.clear()
        return self._hash.hexdigest()[:32]


def _without(message: Message, *fields: str) -> Message:
    return {field: value for field, value in message.items() if field not in fields}
