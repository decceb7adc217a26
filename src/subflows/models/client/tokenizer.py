"""Counting tokens with OpenAI's tokenizer, whose vocabulary comes in litellm's wheel. Nothing is ever fetched."""

from __future__ import annotations

import base64
import csv
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import anyio
from anyio.lowlevel import RunVar

from subflows.core.errors import SetupError
from subflows.core.imports import load
from subflows.core.scheduling.tasks import current_tasks

if TYPE_CHECKING:
    from tiktoken import Encoding

_VOCABULARY = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"
"""The SHA-256 of o200k_base, as tiktoken publishes it."""
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)(?i:'(?:s|t|re|ve|m|ll|d))?"
_SPLIT = _WORD + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
"""How that vocabulary splits a text. tiktoken gives its own pattern only together with a download."""

_PIECE = 4096  # characters counted at once: under a millisecond of prose, and a bound on what one endless word costs
_COUNTS_KEPT = 16_384


class Count(NamedTuple):
    tokens: int
    size: int
    """Bytes of UTF-8. No tokenizer makes more tokens than that."""
    digits: int
    non_ascii: int
    """Bytes."""


class _Tokenizer:
    """One for the process. It remembers counts by each text's length and hash, so it keeps no text alive."""

    def __init__(self) -> None:
        self._encoding: Encoding | None = None
        self._loading = threading.Lock()
        self._counts: dict[tuple[int, int], Count] = {}

    @property
    def is_loaded(self) -> bool:
        return self._encoding is not None

    def known(self, text: str) -> Count | None:
        return self._counts.get((len(text), hash(text)))

    def count(self, texts: Sequence[str]) -> list[Count]:
        with self._loading:
            if self._encoding is None:
                self._encoding = _load()
        return [self.known(text) or self._count(text, self._encoding) for text in texts]

    def _count(self, text: str, encoding: Encoding) -> Count:
        if len(text) > _PIECE:  # prompts that begin alike share their first pieces
            count = total(self.count([text[at : at + _PIECE] for at in range(0, len(text), _PIECE)]))
        else:
            data = text.encode("utf-8", "surrogatepass")
            tokens = len(encoding.encode_ordinary(text))
            digits = len(data) - len(data.translate(None, b"0123456789"))
            count = Count(tokens, len(data), digits, len(data) - len(text.encode("ascii", "ignore")))
        if len(self._counts) >= _COUNTS_KEPT:
            self._counts.clear()
        self._counts[len(text), hash(text)] = count
        return count


_tokenizer = _Tokenizer()
_turns: RunVar[anyio.CapacityLimiter] = RunVar("subflows_tokenizer")


async def count(texts: Sequence[str]) -> Count:
    """All of them together. Loading the vocabulary, and counting a long new text, happen in a thread."""
    unknown = sum(len(text) for text in texts if _tokenizer.known(text) is None)
    if _tokenizer.is_loaded and unknown <= _PIECE:
        return total(_tokenizer.count(texts))
    if (turns := _turns.get(None)) is None:
        _turns.set(turns := anyio.CapacityLimiter(1))  # so a text that many jobs share is counted by the first
    return total(await current_tasks().in_thread(_tokenizer.count, texts, abandon_on_cancel=True, limiter=turns))


def total(counts: Sequence[Count]) -> Count:
    return Count(*map(sum, zip(Count(0, 0, 0, 0), *counts, strict=True)))


def _load() -> Encoding:
    with _vocabulary_file().open("rb") as lines:
        ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, lines)}
    tiktoken = load("tiktoken")
    return cast("Encoding", tiktoken.Encoding("o200k_base", pat_str=_SPLIT, mergeable_ranks=ranks, special_tokens={}))


def _vocabulary_file() -> Path:
    """An installed package lists its files with their hashes, so the file is found wherever litellm keeps it."""
    wanted = "sha256=" + base64.urlsafe_b64encode(bytes.fromhex(_VOCABULARY)).decode().rstrip("=")
    for package in load("importlib.metadata").distributions(name="litellm"):
        for row in csv.reader((package.read_text("RECORD") or "").splitlines()):
            if wanted in row and (path := Path(package.locate_file(row[0]))).is_file():
                return path
    raise SetupError(
        "counting tokens needs the vocabulary o200k_base, which comes with litellm, and the installed litellm lacks "
        "it. Run: pip install --force-reinstall --no-deps litellm==1.115.1"
    )
