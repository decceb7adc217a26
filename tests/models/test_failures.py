import json

import pytest

from subflows.models.wire.failures import Failures

FAILURES = Failures("acme", "m", {"api_key": "sk-secret-123"})


def verdict(error):
    return {name for name in ("retry", "lasting", "billed") if getattr(error, name)}


@pytest.mark.parametrize(
    ("event", "status", "expected"),
    [
        ({"error": {"code": 400, "message": "no"}}, 400, set()),
        ({"error": {"code": "429", "message": "no"}}, 429, {"retry"}),
        ({"type": "error", "error": {"type": "overloaded_error", "message": "no"}}, 529, {"retry"}),
        ({"type": "error", "code": "rate_limit_exceeded", "message": "no"}, 429, {"retry"}),
        ({"response": {"status": "failed", "error": {"code": "server_error", "message": "no"}}}, 500, {"retry"}),
        ({"error": {"code": 429, "message": "no", "type": "insufficient_quota"}}, 429, {"lasting"}),
        ({"error": {"code": "tool_use_failed", "message": "no"}}, None, {"retry", "billed"}),
        ({"error": "no"}, None, {"retry", "billed"}),
    ],
)
def test_an_error_inside_a_200_is_classed_by_what_it_says(event, status, expected):
    error = FAILURES.inside(event, began=False)
    assert (error.status, verdict(error)) == (status, expected)
    assert ": no." in str(error)
    assert FAILURES.inside(event, began=True).billed


@pytest.mark.parametrize(
    ("status", "said", "headers", "expected"),
    [
        (400, {"code": "tool_use_failed", "failed_generation": "prompt is too long"}, {}, {"retry", "billed"}),
        (400, {"message": "The model is overloaded."}, {}, {"retry"}),
        (400, {"message": "Unknown field."}, {}, set()),
        (402, {"metadata": {"reason": "in_flight_budget_exhausted"}}, {}, {"retry"}),
        (402, {"message": "Wait."}, {"retry-after": "1"}, {"retry"}),
        (402, {"message": "Insufficient credits."}, {}, {"lasting"}),
    ],
)
def test_a_400_or_402_that_passes_is_retried(status, said, headers, expected):
    assert verdict(FAILURES.rejected(status, json.dumps({"error": said}), headers)) == expected


def test_an_error_inside_a_200_quotes_no_key():
    assert "sk-secret" not in str(FAILURES.inside({"error": {"code": 401, "message": "sk-secret-123"}}, began=False))
