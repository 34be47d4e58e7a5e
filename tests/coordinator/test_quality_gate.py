"""The output check of language models tells rounding from damage, on whichever requests the damage shows."""

import json

import pytest

from tests.support import chat_engine
from tests.support.quality_gate import Gate, mixed_requests, simulated, write
from tritune.agent.servers import scored_answer
from tritune.common.answers import Answer, OutputTensor
from tritune.common.prompts import PromptFile
from tritune.coordinator.plan.prompts.sets import read_prompts
from tritune.coordinator.ranking.differences import compare
from tritune.coordinator.ranking.generations import Judge, Verdict


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return read_prompts(write(tmp_path_factory.mktemp("gate") / "p.jsonl", mixed_requests(0))).file


@pytest.fixture(scope="module")
def gate(file):
    return Gate(simulated(file))


@pytest.mark.parametrize("damage", chat_engine.DAMAGES)
@pytest.mark.parametrize("fault", chat_engine.FAULTS)
def test_a_fault_on_one_kind_of_request_is_caught_beside_rounding(file, gate, fault, damage):
    assert gate.finding(simulated(file, "--kernel=1", f"--fault={fault}", f"--damage={damage}")).differs == (True,)


@pytest.mark.parametrize("kernel", [1, 2, 3])
def test_another_kernel_passes_with_log_probabilities_and_fails_without(file, gate, kernel):
    finding = gate.finding(simulated(file, f"--kernel={kernel}"))
    assert finding.differs == (False,) and finding.figures == ({"output_agreement": 1.0},)
    assert finding.requests == 32 and finding.agreement_interval[0] == pytest.approx(0.891, abs=0.001)
    unscored = Gate(simulated(file, "--unscored"))
    assert unscored.finding(simulated(file, "--unscored", f"--kernel={kernel}")).differs == (True,)
    assert unscored.finding(simulated(file, "--unscored")).differs == (False,)


def test_a_coarse_kernel_fails(file, gate):
    assert gate.finding(simulated(file, "--kernel=1", "--noise=0.8")).differs == (True,)


@pytest.mark.parametrize("damage", ["stuck", "gibberish"])
def test_a_late_fault_is_caught_where_every_answer_has_parted_before(file, damage):
    def late(text):
        tokens = [[(f" {word}", -0.6), (" other", -0.7)] for word in text]
        return generation([*tokens, *broken[damage]])

    broken = {
        "stuck": [[("!", -0.1), ("?", -3)]] * 20,
        "gibberish": [[(f" x{n}", -6), (" y", -6.1)] for n in range(20)],
    }
    sound = generation([[(" other", -0.6), (" a", -0.7)], *([(f" w{n}", -0.5), (" v", -2)] for n in range(40))])
    assert Judge([sound]).verdict(sound, late("abcdefghij")) == Verdict.RUINED


@pytest.mark.parametrize("flags", [[], ["--unscored"]])
@pytest.mark.parametrize("fault", ["longest", "late"])
def test_made_up_prompts_are_checked_at_the_lengths_that_were_asked_for(fault, flags):
    """This model ends its answers after 5 tokens, unless they are held."""
    flags = [*flags, "--ends-after=5"]
    gate = Gate(simulated(PromptFile(), *flags))
    assert gate.finding(simulated(PromptFile(), *flags, f"--fault={fault}")).differs == (True,)


def generation(places, message=None):
    def entry(ranked):
        others = [{"token": token, "logprob": logprob} for token, logprob in sorted(ranked, key=lambda one: -one[1])]
        return {"token": ranked[0][0], "logprob": ranked[0][1], "top_logprobs": others if ranked[1:] else []}

    text = "".join(ranked[0][0] for ranked in places if not ranked[0][0].startswith("<"))
    choice = {"message": message or {"content": text}, "logprobs": {"content": list(map(entry, places))}}
    return scored_answer.read(json.dumps({"choices": [choice]}).encode(), "")


START = [("Yes", -0.1), ("No", -2.5)]
PARTINGS = {
    "a near tie": ([(" a", -0.6), (" b", -0.8)], [(" b", -0.6), (" a", -0.8)], Verdict.AS_GOOD),
    "a preference": ([(" a", -0.3), (" b", -1.5)], [(" b", -0.6), (" a", -0.8)], Verdict.DIFFERS),
    "a sure token": ([(" a", -0.01), (" b", -5)], [(" b", -0.6), (" a", -0.8)], Verdict.RUINED),
    "a broken sampler": ([(" a", -0.1), (" b", -2.6)], [(" b", -2.6), (" a", -0.1)], Verdict.RUINED),
    "a penalty on both sides": ([(" a", -2.0), (" b", -0.2)], [(" b", -0.2), (" a", -2.1)], Verdict.AS_GOOD),
    "an accepted draft": ([(" a", -0.6), (" b", -0.8)], [(" b", 0.0)], Verdict.AS_GOOD),
    "an end by either name": ([("<|im_end|>", -0.6), (" b", -0.8)], [(" b", -0.6), ("", -0.8)], Verdict.AS_GOOD),
    "an end that never comes": ([("", -0.01), (" b", -5)], [(" b", -0.1), (" c", -3)], Verdict.RUINED),
    "going on past the end": ([("</s>", -0.01), (" b", -5)], [(" b", -5), ("", -0.01)], Verdict.AS_GOOD),
}


@pytest.mark.parametrize(("theirs", "ours", "verdict"), PARTINGS.values(), ids=PARTINGS)
def test_what_counts_is_how_sure_the_model_was_where_answers_part(theirs, ours, verdict):
    theirs, ours = generation([START, theirs]), generation([START, ours])
    assert Judge([theirs]).verdict(theirs, ours) == verdict


def test_drafts_that_are_streamed_without_scores_do_not_put_the_answers_out_of_step():
    sure = [[(word, -0.01), (" x", -5)] for word in (" the", " Roman", " Empire")]
    theirs = generation([START, *sure, [(" sounds", -0.6), (" is", -0.7)]])
    entry = {"token": "Yes", "logprob": -0.1, "top_logprobs": [{"token": one, "logprob": p} for one, p in START]}

    def streamed(*texts):
        chunks = [{"delta": {"content": "Yes"}, "logprobs": {"content": [entry]}}]
        chunks += [{"delta": {"content": text}} for text in texts]
        return scored_answer.read(b"".join(chat_engine.event({"choices": [one]}) for one in chunks), "")

    assert Judge([theirs]).verdict(theirs, streamed(" the", " Roman Empire is old")) == Verdict.AS_GOOD
    assert Judge([theirs]).verdict(theirs, streamed(" the Roman Republic is old")) == Verdict.RUINED


@pytest.mark.parametrize(
    ("scores", "agrees"),
    [
        ([19, 18, 4, 0, 1], True),
        ([8.9, 9.0, 5, 1, 0], True),
        ([9, 8.9, 0, 1, 5], False),
        ([5, 9, 8.9, 1, 0], False),
        ([0, 0, 0, 0, 0], False),
    ],
)
def test_a_ranking_agrees_if_its_top_results_do(scores, agrees):
    theirs, ours = (Answer(0, (OutputTensor.of_ranking(one),)) for one in ([9, 8.9, 5, 1, 0], scores))
    assert (not compare({0: theirs}, [ours], True)[0].disagreeing) == agrees


CALL = {"tool_calls": [{"function": {"name": "look_up", "arguments": '{"order": 7, "town": "Rome"}'}}]}
DELIVERIES = {
    "another layout": ([{"function": {"name": "look_up", "arguments": '{"town":"Rome","order":7}'}}], None, True),
    "another tool": ([{"function": {"name": "cancel", "arguments": '{"order": 7, "town": "Rome"}'}}], None, False),
    "no parser": ([], 'look_up {"order": 7, "town": "Rome"}', False),
}


@pytest.mark.parametrize(("calls", "content", "is_good"), DELIVERIES.values(), ids=DELIVERIES)
def test_the_same_tokens_must_reach_the_client_as_the_same_answer(calls, content, is_good):
    places = [[(word, -0.01), (" x", -5)] for word in ("look_up", ' {"order": 7,', ' "town": "Rome"}')]
    theirs, ours = generation(places, CALL), generation(places, {"tool_calls": calls, "content": content})
    assert Judge([theirs]).verdict(theirs, ours) == (Verdict.AS_GOOD if is_good else Verdict.RUINED)


def test_thoughts_that_leak_into_the_content_show_though_the_answers_part_at_a_near_tie():
    sure = [[(f" thought{n}", -0.01), (" x", -5)] for n in range(9)]
    theirs = generation([*sure, [(" a", -0.6), (" b", -0.7)]], {"reasoning": generation(sure).answer, "content": "a"})
    assert Judge([theirs]).verdict(theirs, generation([*sure, [(" b", -0.6), (" a", -0.7)]])) == Verdict.DIFFERS


@pytest.mark.parametrize(("gap", "verdict"), [(0.3, Verdict.AS_GOOD), (2.5, Verdict.RUINED)])
def test_a_character_of_several_tokens_is_judged_by_its_first(gap, verdict):
    """As llama.cpp writes it: the whole character with the scores of its last byte, and a part with its text cut."""

    def read(token, logprob, *others):
        candidates = [
            {"token": data.decode(errors="ignore"), "bytes": list(data), "logprob": own} for data, own in others
        ]
        first = {"token": "Yes", "logprob": -0.1, "top_logprobs": [{"token": one, "logprob": p} for one, p in START]}
        scores = {"content": [first, {"token": token, "logprob": logprob, "top_logprobs": candidates}]}
        choice = {"message": {"content": f"Yes{token}"}, "logprobs": scores}
        return scored_answer.read(json.dumps({"choices": [choice]}).encode(), "")

    theirs = read(" ¿", -0.03, (b"\xbf", -0.03), (b"\xa1", -4))
    assert Judge([theirs]).verdict(theirs, read(" bu", -1, (b" bu", -1), (b" \xc2", -1 - gap))) == verdict
