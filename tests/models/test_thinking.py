from hypothesis import given, settings
from hypothesis import strategies as st

from subflows.models.protocol import Reply
from subflows.models.wire.thinking import BoundThinking


@settings(derandomize=True, max_examples=100)
@given(st.lists(st.tuples(st.sampled_from("AB"), st.integers(0, 2)), max_size=8))
def test_thinking_goes_back_exactly_when_all_before_it_is_as_it_was_signed(turns):
    messages = []
    for system, forgotten in turns:
        messages = [*messages[forgotten:], {"role": "user", "content": "Go."}]
        bound = BoundThinking(system, messages)
        for place, (stored, sent) in enumerate(zip(messages, bound.messages, strict=True)):
            is_valid = stored.get("thinking_blocks") == [[system, bound.messages[:place]]]
            assert ("thinking_blocks" in sent) == is_valid
            assert "bound_to" not in sent
        reply = Reply(extra={"thinking_blocks": [[system, bound.messages]]})
        bound.mark(reply)
        messages.append({**reply.extra, "role": "assistant", "content": "Done."})


def test_thinking_with_no_mark_is_left_out():
    stored = {"role": "assistant", "content": "Done.", "thinking_blocks": [{"type": "thinking"}]}
    assert BoundThinking("A", [stored]).messages == [{"role": "assistant", "content": "Done."}]
