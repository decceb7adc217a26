"""Reads a structured answer out of a model's reply.

The rule: recover an answer when exactly one valid reading exists and nothing has to be invented.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from subflows_sandbox.shared.schemas.fragments import find_fragments, respell_scalar, respell_whole
from subflows_sandbox.shared.schemas.shapes import ALL_KINDS, Shape, kind_of
from subflows_sandbox.shared.schemas.strict_json import (
    MAX_DEPTH,
    Answer,
    Invalid,
    NotJson,
    canonical,
    clip,
    dumps,
    parse,
    show,
)

T = TypeVar("T")

MAX_REPLY = 4_000_000
MAX_RECOVERED_REPLY = 1_000_000
MAX_LAYERS = 3

_BLANK = " \t\r\n\ufeff\u200b\u00a0"
_NEUTRAL_KEYS = frozenset({"answer", "arguments", "data", "json", "output", "response", "result", "value"})
_FAILURE_KEYS = frozenset({"error", "refusal"})

Verdicts = Generator[str, Answer[T] | Invalid, Answer[T]]
"""Yields JSON texts, is sent the result of validating each, and returns the answer."""


@dataclass(frozen=True, slots=True, eq=False)
class Schema(Generic[T]):
    """A checked schema. Jobs share it, so treat `json_schema` as read-only."""

    json_schema: dict[str, Any] | bool
    validate: Callable[[str], Answer[T]] = field(repr=False)
    """Takes JSON text as it stands, with no recovery. Raises `Invalid`."""
    shape: Shape = field(repr=False)
    envelope: dict[str, Any] | None = field(default=None, repr=False)
    """What it was given as, if that only held the schema."""
    is_type: bool = False
    """pydantic checks its answers, and reads a `format` more freely than `json_schema` would."""


class OutputError(Exception):
    """A reply holds no answer. The message is short, and written for the model as much as for the user."""


def read_answer(text: str, schema: Schema[T]) -> Answer[T]:
    """The one valid answer in `text`. Raises `OutputError`."""
    _check_size(text)
    verdict: Answer[T] | Invalid
    try:
        return schema.validate(text)
    except Invalid as error:
        steps: Verdicts[T] = recover(text, schema.shape, error)
    try:
        candidate = next(steps)
        while True:
            try:
                verdict = schema.validate(candidate)
            except Invalid as error:
                verdict = error
            candidate = steps.send(verdict)
    except StopIteration as done:
        answer: Answer[T] = done.value
        return answer


def recover(text: str, shape: Shape, refused: Invalid | None = None) -> Verdicts[T]:
    """`read_answer` for a caller that validates elsewhere. `refused` is the verdict on `text`, if it has one."""
    _check_size(text)
    if refused is None:
        verdict = yield text
        if isinstance(verdict, Answer):
            return verdict
        refused = verdict
    if len(text) > MAX_RECOVERED_REPLY:
        raise _failed(refused)
    try:
        fragments = _fragments(text, shape)
    except Invalid as error:
        raise _failed(error) from None
    if not fragments:
        what = f"found no JSON in {show(text.strip(_BLANK))}" if text.strip(_BLANK) else "the reply is empty"
        raise OutputError(f"structured output missing: {what}")

    answers: dict[str, Answer[T]] = {}
    refusals: list[tuple[int, Invalid]] = []
    for fragment in fragments:
        verdict = yield from _judge(fragment, shape, {text: refused})
        if isinstance(verdict, Invalid):
            refusals.append((len(fragment), verdict))
            continue
        answers.setdefault(canonical(parse(verdict.json)[0]), verdict)
        if len(answers) > 1:
            first, second = (clip(answer.json) for answer in answers.values())
            raise _failed(Invalid(f"output: two different answers, {first} and {second}; give only one"))
    longest_refused = max(refusals, key=lambda refusal: refusal[0], default=None)
    for answer in answers.values():
        # Beside a failed attempt, `[]` or a citation such as `[1]` in mid-line is part of the prose, however valid.
        if longest_refused is None or not _is_incidental(answer.json, text):
            return answer
    assert longest_refused is not None
    raise _failed(longest_refused[1])


def _check_size(text: str) -> None:
    if len(text) > MAX_REPLY:
        raise _failed(Invalid(f"output: the reply is longer than {MAX_REPLY:,} characters"))


def _failed(reason: Invalid) -> OutputError:
    error = OutputError(f"structured output failed validation: {reason}")
    error.__cause__ = reason.__cause__
    return error


def _is_incidental(compact: str, text: str) -> bool:
    slight = compact in ("[]", "{}") or (compact[0] == "[" and compact[1:-1].isdigit())
    return slight and compact not in map(str.strip, text.splitlines())


def _fragments(text: str, shape: Shape) -> list[str]:
    """The pieces of a reply that could each be the answer."""
    if whole := _whole(text, shape):
        return [whole]
    found = find_fragments(text)
    if found.start and (whole := _whole(text[found.start :], shape)):
        return [*found.texts, whole] if not whole.startswith('"') else [whole]
    return [dumps(fragment) if fragment in shape.words else fragment for fragment in found.texts]


def _whole(text: str, shape: Shape) -> str | None:
    """`text` as one JSON value, if that is all it is. Nothing inside it is then taken for an answer."""
    text = text.strip(_BLANK)
    if text in shape.words:
        return dumps(text)
    text = respell_scalar(text)
    try:
        parse(text)
    except NotJson:
        return None
    except Invalid:
        if text[0] in "[{":
            return None  # parsing stopped early, so more may follow
    return text


def _judge(
    fragment: str, shape: Shape, known: dict[str, Invalid]
) -> Generator[str, Answer[T] | Invalid, Answer[T] | Invalid]:
    """The most literal reading of a fragment that is valid, or else the most useful refusal."""
    try:
        value, _ = parse(fragment)
    except Invalid as error:
        return error
    refusal = known.get(fragment)
    if refusal is None:
        verdict = yield fragment
        if isinstance(verdict, Answer):
            return verdict
        refusal = verdict
    for reading, plausible in _readings(value, shape):
        verdict = yield dumps(reading)
        if isinstance(verdict, Answer):
            return verdict
        if plausible:
            refusal = verdict
    return refusal


def _readings(value: Any, shape: Shape) -> Iterator[tuple[Any, bool]]:
    """Ever less literal readings of a value, each with whether the model surely meant it."""
    plausible = True
    for layer in range(MAX_LAYERS + 1):
        if layer:
            yield value, plausible
        decoded = decode_strings(value, shape)
        if decoded is not value and canonical(decoded) != canonical(value):
            yield decoded, plausible
        value = decoded
        if not (isinstance(value, dict) and len(value) == 1):
            return
        ((key, value),) = value.items()
        if not _is_wrapper(key, value, shape):
            return
        plausible = plausible and (kind_of(value) in shape.kinds or key.lower() in _NEUTRAL_KEYS)
        plausible = plausible and not (isinstance(value, dict) and shape.names and shape.names.isdisjoint(value))


def _is_wrapper(key: str, inner: Any, shape: Shape) -> bool:
    """Whether dropping `key` loses nothing. In `{"error": "no access"}` or `{"unsafe": true}` it would."""
    if key in shape.names or key.lower() in _FAILURE_KEYS:
        return False
    if key.lower() in _NEUTRAL_KEYS:
        return isinstance(inner, dict) or shape.kinds != ALL_KINDS
    if isinstance(inner, dict):
        return not shape.names.isdisjoint(inner)
    return isinstance(inner, list) and "object" not in shape.kinds


def decode_strings(value: Any, shape: Shape, room: int = MAX_DEPTH) -> Any:
    """`value` with each array or object that was sent as a string decoded, wherever a string can't be meant."""
    if not room:
        return value
    if isinstance(value, str) and "string" not in shape.kinds:
        value = _decode(value)
    if isinstance(value, dict):
        return {key: decode_strings(member, shape.child(key), room - 1) for key, member in value.items()}
    if isinstance(value, list):
        return [decode_strings(item, shape.child(index), room - 1) for index, item in enumerate(value)]
    return value


def _decode(text: str) -> Any:
    value: Any = text
    with suppress(Invalid):
        for _ in range(MAX_LAYERS):
            value = parse(respell_whole(value.strip(_BLANK)))[0]
            if isinstance(value, (dict, list)):
                return value
            if not isinstance(value, str):
                break
    return text
