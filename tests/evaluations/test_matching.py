import datetime
import enum
from decimal import Decimal

import pydantic
import pytest

from subflows import UsageError
from subflows.evaluations.matching import fits_cell


class Topic(enum.Enum):
    LATE = "Late delivery"


class Ticket(pydantic.BaseModel):
    main_topic: Topic
    reason: str


@pytest.mark.parametrize(
    ("output", "cell", "fits"),
    [
        ("Billing\n", " billing", True),
        ("billing", "shipping", False),
        (12.5, "12.50", True),
        ("3", 3.0, True),
        (Decimal("0.10"), 0.1, True),
        (12345678901234567, "12345678901234568", False),
        ("7", "007", False),
        (True, "Yes", True),
        (False, "TRUE", False),
        (None, None, True),
        ("", None, True),
        (0, None, False),
        (Topic.LATE, "late  delivery", True),
        (Ticket(main_topic=Topic.LATE, reason="It says so."), "LATE DELIVERY", True),
        ({"label": "a"}, "A", True),
        ({"a": 1, "b": 2}, '{"b": 2.0, "a": 1}', True),
        (["a", "b"], "A; b", True),
        (datetime.date(2026, 3, 4), "2026-03-04", True),
        ("2026-03-04", datetime.datetime(2026, 3, 4), True),
    ],
)
def test_an_output_is_compared_with_a_cell_as_people_would(output, cell, fits):
    assert fits_cell(output, "Main topic", cell) is fits


def test_it_does_not_guess_among_fields():
    with pytest.raises(UsageError, match="'main_topic', 'reason', and none is named after the column 'label'"):
        fits_cell(Ticket(main_topic=Topic.LATE, reason=""), "label", "late delivery")
