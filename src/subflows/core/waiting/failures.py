"""`max_failures`: when a map's failed items stop it."""

from __future__ import annotations

import math
import numbers
from collections import Counter
from typing import Any, Literal

from subflows.core.errors import LimitError, UsageError
from subflows.core.jobs.items import Item
from subflows.core.results import Result, cause_of

MaxFailures = float | Literal["auto"] | None

TRIAL_ITEMS = 50
_ERRORS_COUNTED = 1000  # different ones
_SHOWN_OF_AN_ERROR = 1000  # characters


class Tolerance:
    """Of any number of failures. A map tells it what happens to its items, and asks whether more may start."""

    @property
    def room(self) -> float:
        """How many more items may start now. It is above 0 whenever none is running."""
        return math.inf

    def start(self, item: Item[Any]) -> None:
        pass

    def note(self, item: Item[Any]) -> None:
        """The item has sent its first request, or has begun or ceased to wait."""

    def settle(self, item: Item[Any], result: Result[Any]) -> LimitError | None:
        """Gives the reason to stop, if there is one now."""
        return None

    def finish(self) -> LimitError | None:
        """The same, once the map has no more items."""
        return None


class _Errors:
    def __init__(self) -> None:
        self.count = 0
        self._texts: Counter[str] = Counter()
        self._cause: BaseException | None = None  # of the commonest, for its traceback

    def add(self, result: Result[Any]) -> None:
        self.count += 1
        text = str(result.error).replace(f"{result.path}/", "")[:_SHOWN_OF_AN_ERROR]
        if text in self._texts or len(self._texts) < _ERRORS_COUNTED:
            self._texts[text] += 1
            if self._texts.most_common(1)[0][0] == text:
                self._cause = cause_of(result)

    def limit(self, why: str, advice: str) -> LimitError:
        text, count = self._texts.most_common(1)[0]
        error = LimitError(f"{why}. {advice} The commonest error ({count:,} of {self.count:,}): {text}")
        error.__cause__ = self._cause
        return error


class _Bound(Tolerance):
    """A count, or a share of all items. If their number is unknown, it is a share of those so far, or of 50."""

    def __init__(self, most: float, total: int | None) -> None:
        self._most = most
        self._total = total
        self._started = 0
        self._errors = _Errors()

    def start(self, item: Item[Any]) -> None:
        self._started += 1

    def settle(self, item: Item[Any], result: Result[Any]) -> LimitError | None:
        if not _has_failed(item, result):
            return None
        self._errors.add(result)
        return self._check(self._total or max(self._started, TRIAL_ITEMS))

    def finish(self) -> LimitError | None:
        return self._check(self._total or self._started)

    def _check(self, items: int) -> LimitError | None:
        failed = self._errors.count
        is_count = isinstance(self._most, numbers.Integral)
        if not failed or (failed if is_count else failed / items) <= self._most:
            return None
        why = f"{failed:,} of its items failed, which is more than max_failures={self._most}"
        return self._errors.limit(why, "Fix the cause, or allow more.")


class _Trial(Tolerance):
    """`"auto"`. The first 50 items that send a request are the sample, and it is over once a paid item completes.

    Only such an item shows that the workflow works: one that skips an empty row does not. One whose answers came from
    the store does, so a resume goes on although all that it tries again fails again.
    """

    def __init__(self) -> None:
        self._is_over = False
        self._has_completed = False  # any item, paid or not
        self._working: set[Item[Any]] = set()
        self._sample: set[Item[Any]] = set()  # those that have not settled
        self._errors = _Errors()  # of paid items

    @property
    def room(self) -> float:
        if self._is_over:
            return math.inf
        # A failed item keeps its place, or the whole table could fail while the sample's slowest item is at work.
        failed = self._errors.count if self._sample <= self._working else 0
        if self._has_completed and failed < TRIAL_ITEMS:
            return math.inf
        return max(TRIAL_ITEMS - len(self._working) - failed, 0)

    def start(self, item: Item[Any]) -> None:
        self.note(item)

    def note(self, item: Item[Any]) -> None:
        if self._is_over:
            return
        if item.waits:
            self._working.discard(item)
        else:
            self._working.add(item)
        if item.has_sent and len(self._sample) + self._errors.count < TRIAL_ITEMS:
            self._sample.add(item)

    def settle(self, item: Item[Any], result: Result[Any]) -> LimitError | None:
        self._working.discard(item)
        self._sample.discard(item)
        if self._is_over:
            return None
        if result.ok:
            self._has_completed = True
            self._is_over = item.has_sent or item.was_served
        elif item.has_sent and _has_failed(item, result):
            self._errors.add(result)
        if self._is_over or self._sample or self._errors.count < TRIAL_ITEMS:
            return None
        why = f"the first {TRIAL_ITEMS} items that sent a request all failed"
        return self._errors.limit(why, "Fix the cause, or pass max_failures=None to go on.")


def _has_failed(item: Item[Any], result: Result[Any]) -> bool:
    return result.status == "failed" and not item.met_limit


def tolerance_for(name: str, most: object, total: int | None) -> Tolerance:
    if most is None:
        return Tolerance()
    if isinstance(most, str) and most == "auto":
        return _Trial()
    if isinstance(most, numbers.Integral) and not isinstance(most, bool) and int(most) >= 0:
        return _Bound(int(most), total)
    if isinstance(most, float) and 0 <= most < 1:
        return _Bound(most, total)
    raise UsageError(
        f'max_failures of map {name!r} must be a whole number, a share below 1 such as 0.05, "auto" or None; '
        f"got {most!r:.100}."
    )
