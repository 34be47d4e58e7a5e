"""Each reading of what limits a config, on a real model built to have that limit."""

import pytest

from tests.support.models import sleeper, tunable
from tests.support.user import ONE_POINT

REPEATED = {"confirm": 2, "min_duration": 2}
CASES = {
    "compute": ({"own_ms": 20}, 1),
    "queueing": ({"own_ms": 10}, 8),
    "unfilled_batches": (
        {"batch": 64, "own_ms": 5, "extra": "dynamic_batching { max_queue_delay_microseconds: 30000 }"},
        2,
    ),
    "copying": ({"dims": "2000000", "own_ms": 0}, 1),
}


@pytest.mark.parametrize("limit", CASES)
@pytest.mark.long
def test_the_limit_is_named(user, limit):
    model, concurrency = CASES[limit]
    sleeper(user.models, **model)
    flags = {"shared-memory": "system"} if limit == "copying" else None
    user.profile(
        **ONE_POINT, concurrency=concurrency, perf_analyzer_flags=flags, **(REPEATED if limit == "copying" else {})
    )
    assert user.best()["limited_by"][0]["kind"] == limit


@pytest.mark.long
def test_a_load_generator_that_cannot_keep_up_is_named(user):
    """Spelling inputs out as JSON costs the client and the transport far more than the model takes."""
    # The answer is short, as Triton counts the time to spell it out as the model's own.
    tunable(user.models, dims="30000", data="INT32", ms=0, answer="short")
    flags = {"input-tensor-format": "json", "output-tensor-format": "json"}
    user.profile(**ONE_POINT, client_protocol="http", perf_analyzer_flags=flags, **REPEATED)
    assert "load_generator" in [finding["kind"] for finding in user.best()["limited_by"]]
