"""Prompts of real size: a system prompt of 20 KB, and rows of 1 KB."""

import random
import subprocess

_WORDS = (random.__doc__ + subprocess.__doc__).split()


def prose(chance: random.Random, size: int) -> str:
    """Words of English in no order, which compress about as real text does."""
    return " ".join(chance.choices(_WORDS, k=size // 3))[:size]


SYSTEM = prose(random.Random(0), 20_000)
_PAGES = prose(random.Random(1), 4_000_000)


def text_of_row(number: int) -> str:
    """1,000 characters. They are cut from a long text, which costs next to nothing beside a job."""
    start = number * 1009 % (len(_PAGES) - 1000)
    return f"{number} {_PAGES[start : start + 980]} {number}".ljust(1000, ".")
