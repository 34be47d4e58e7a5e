"""A server's error loses what it quotes of the user's files, and keeps its cause."""

import base64
import json

import pytest

from tritune.common import outcome
from tritune.common.outcome import Failure, LoadResult, Outcome
from tritune.coordinator.plan.inputs import Inputs
from tritune.coordinator.sweep.privacy import UsersText

PROMPT = "Dear Zebedee,\nthe patient Müller (card 4929-7731) has the 秘密 diagnosis: quinsy"
ENCODED = base64.b64encode(PROMPT.encode()).decode()
TELLING = ("zeb", "patient", "ller", "4929", "7731", "秘", "79d8", "diagn", "quin", "15043")


@pytest.mark.parametrize(
    "source",
    [json.dumps([PROMPT]), json.dumps({"data": [{"IN": {"b64": ENCODED}}]})],
)
@pytest.mark.parametrize(
    "quote",
    [PROMPT, PROMPT[:9], PROMPT[-12:], PROMPT.upper(), json.dumps(PROMPT), repr(PROMPT.encode()), "[15043, 29892]"],
)
def test_any_quote_goes_and_the_cause_stays(source, quote):
    said = f"the maximum context length is 4096 tokens, so we reject {quote} entirely"
    failure = Failure(outcome.MODEL_ERROR, f"The server answered 400: {said}", (said,))
    result = Outcome(failure, (LoadResult("m", {}, error_message=said),))
    kept = UsersText([Inputs(sources={"file": source.encode()})]).removed_from(result)
    assert kept.failure.message.startswith("The server answered 400: ")
    for text in (kept.failure.message, *kept.failure.log, kept.loads[0].error_message):
        assert not [word for word in TELLING if word in text.lower()]
        assert "the maximum context length is 4096 tokens" in text and text.endswith("entirely")
    assert UsersText([Inputs()]).removed_from(result) == result
