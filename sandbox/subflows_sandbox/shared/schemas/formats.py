"""The values of `format` that are enforced. Any other only describes its string."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

EXAMPLES = {
    "date": "2025-01-{day:02}",
    "date-time": "2025-01-{day:02}T12:00:00Z",
    "time": "12:{day:02}:00Z",
    "duration": "P{n}D",
    "uuid": "00000000-0000-4000-8000-{n:012}",
    "ipv4": "192.0.2.{day}",
    "ipv6": "2001:db8::{day}",
    **dict.fromkeys(("email", "idn-email"), "user{n}@example.com"),
    **dict.fromkeys(("hostname", "idn-hostname"), "host{n}.example.com"),
    **dict.fromkeys(("uri", "iri", "uri-reference", "iri-reference"), "https://example.com/{n}"),
}
"""For each of them, a template of strings that fit it."""


def fits(format: str, value: object) -> bool:
    if format not in EXAMPLES or not isinstance(value, str):
        return True
    try:
        return bool(_validator(format).is_valid(value))
    except UnicodeEncodeError:
        return False


@cache
def format_checker() -> Any:
    from jsonschema import FormatChecker

    checker = FormatChecker(())
    for format in EXAMPLES:
        checker.checks(format)(partial(fits, format))
    return checker


@cache
def _validator(format: str) -> Any:
    """jsonschema's own checks need six more packages, and take any text with an `@` for an e-mail address."""
    import jsonschema_rs

    bare_address = jsonschema_rs.EmailOptions(allow_display_text=False)
    return jsonschema_rs.Draft202012Validator({"format": format}, validate_formats=True, email_options=bare_address)
