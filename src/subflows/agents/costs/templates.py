"""Which texts were filled in from the same template, as far as their fixed beginnings and endings show."""

from __future__ import annotations

import os.path
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import AnyStr, TypeVar

T = TypeVar("T")

# Texts that go on with the same word have a template if they are this many, and this share of those compared.
_LEAST_COUNT = 3
_LEAST_SHARE = 0.05

_EDGE = 200  # characters that are read at each end of a text
_LONGEST_WORD = 6  # bytes; some languages have no spaces


def by_template(groups: Iterable[list[T]], text_of: Callable[[T], str]) -> Iterator[list[T]]:
    """Split each group. Free text may be split too, by its commonest first words. That costs a forecast little."""
    for group in groups:
        texts = list(map(text_of, group))
        if texts.count(texts[0]) == len(texts):
            yield group
            continue
        start = _shared_length(texts)
        beginnings = [_without_digits(text[start : start + _EDGE]) for text in texts]
        endings = [_without_digits(text[-_EDGE:])[::-1] for text in texts]
        for begin_alike in _split(list(range(len(group))), beginnings):
            for end_alike in _split(begin_alike, endings):
                yield [group[index] for index in end_alike]


def _split(indexes: list[int], texts: list[bytes]) -> Iterator[list[int]]:
    """Group these texts by the first word in which they differ, and each group again, while words are common."""
    unsplit = [(indexes, _least(indexes))]
    while unsplit:
        indexes, least = unsplit.pop()
        start = _shared_length([texts[index] for index in indexes])
        words = [texts[index][start : start + _LONGEST_WORD].partition(b" ")[0] for index in indexes]
        common = {word for word, count in Counter(words).items() if least <= count < len(words)}
        if not common:
            yield indexes
            continue
        by_word, others = defaultdict(list), []
        for index, word in zip(indexes, words, strict=True):
            if word in common:
                by_word[word].append(index)
            else:
                others.append(index)
        unsplit += [(alike, least) for alike in by_word.values()]
        if others:
            unsplit.append((others, _least(others)))  # a small stage shows only once the large ones are set aside


def _least(compared: list[int]) -> float:
    return max(_LEAST_COUNT, _LEAST_SHARE * len(compared))


def _shared_length(texts: list[AnyStr]) -> int:
    return len(os.path.commonprefix(texts))  # noqa: RUF071 - these are no paths


def _without_digits(text: str) -> bytes:
    """Bytes are several times as quick at this."""
    return text.encode(errors="ignore").translate(None, b"0123456789")
