"""The headline, and the rest of what page one must tell a reader who has never used tritune."""

import re

import pytest
from msgspec.structs import replace

import simulated_sweep
from simulated_host import Unruly
from tritune.coordinator.checkpoint.contents import Checkpoint
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.ranking.gains import gain_of


def with_metrics(figures):
    """`figures` gives the metrics to replace, by the variant's number and the load."""

    def bend(outcome, number, load):
        return replace(
            outcome, loads=(replace(outcome.loads[0], metrics=outcome.loads[0].metrics | figures(number, load)),)
        )

    return bend


def decided(user, tritune, *arguments):
    output = tritune("report", "--skip-detailed-reports", *arguments)
    found = user.summary()["models"]["m"]
    assert found["headline"] in output and found["headline"] in user.summary_pdf()[0]
    return found


@pytest.mark.parametrize(
    ("question", "kind", "headline"),
    [
        (
            "--latency-budget 100",
            "deploy",
            r"Deploy m_config_\d+: against the default it gives [\d.]+ times the throughput",
        ),
        ("--objectives perf_latency_p99 --min-throughput 300", "deploy", "it meets the goal, and the default does not"),
        ("--objectives gpu_used_memory --min-throughput 60", "keep_default", "no other did clearly better"),
        ("--objectives perf_latency_p99", "keep_default", "^Keep the default config: "),
        ("--latency-budget 100 --min-throughput 9000", "nothing_passes", "and the limit is 9,000 inferences/s"),
        ("--latency-budget 10", "nothing_passes", r"its p99 latency is 17.4 ms, and the limit is 10 ms"),
        (
            "--latency-budget 100 --target-rate 2000",
            "deploy",
            r"^Deploy at least \d replicas of m_config_\d+, to serve 2,000",
        ),
    ],
)
def test_the_headline_answers_the_question_that_was_asked(user, tritune, checkpoint, question, kind, headline):
    checkpoint(variants=12, loads=8)
    found = decided(user, tritune, *question.split())
    assert found["decision"] == kind and re.search(headline, found["headline"]), found["headline"]


def test_a_question_of_latency_gets_an_answer_in_milliseconds(user, tritune, checkpoint):
    checkpoint(variants=2, loads=1, bend=with_metrics(lambda number, _: {"perf_latency_p99": 40.0 - 15 * number}))
    headline = decided(user, tritune, "--objectives", "perf_latency_p99")["headline"]
    assert headline.startswith("Deploy m_config_0: against the default it cuts the p99 latency from 40.0 ms to 25.0 ms")


def test_a_smaller_max_batch_size_comes_with_a_word_about_clients(user, tritune, checkpoint):
    checkpoint(variants=2)
    assert "m will refuse a request of more than 4 items, where it took 8" in tritune("report")


def test_with_prices_the_cheapest_hardware_leads(user, tritune, checkpoint):
    checkpoint(hosts=[{"gpu": "Big"}, {"gpu": "Small", "slowdown": 2}])
    found = decided(user, tritune, "--prices-per-hour", "{1x-big: 8, 1x-small: 1}")
    assert (
        "on 1x-small, the cheapest hardware" in found["headline"] and "A million inferences cost" in found["headline"]
    )


def test_a_gain_that_has_a_price_names_it(user, tritune, checkpoint):
    checkpoint(variants=12, loads=8)
    found = decided(user, tritune, "--objectives", "{perf_throughput: 10, gpu_used_memory: 1}")
    assert re.search("times the throughput, but raises the GPU memory use from 1,340 MB", found["headline"])


def test_a_gain_within_the_noise_is_no_difference(user, tritune, checkpoint):
    checkpoint(variants=2, loads=1, bend=with_metrics(lambda number, _: {"perf_throughput": 100 + 2 * number}))
    found = decided(user, tritune)
    assert found["decision"] == "keep_default" and "makes no difference" in found["headline"]
    assert (found["best"]["variant"], found["best"]["tied_with"]) == ("m_config_default", ["m_config_0"])
    page = user.summary_pdf()[0]
    assert "the default config serves 100.0 inferences/s" in page


def test_an_unconfirmed_tie_gives_the_default_its_own_figure(user, tritune, checkpoint):
    bend = with_metrics(lambda number, _: {"perf_throughput": (100.0, 102.0, 9.0)[number]})
    folder = checkpoint(variants=3, loads=1, bend=bend)
    stored = Checkpoint(folder, print)
    stored.save([replace(list(stored.measurements.values())[-1], key="again", role="confirm", repeat=1)])
    stored.close()
    assert decided(user, tritune)["headline"].endswith("is the default config: its throughput is 100.0 inferences/s")


def test_a_figure_without_an_interval_is_no_surer_than_the_one_with_it():
    def row(value, intervals):
        return Estimate(None, ({"perf_throughput": value},), (intervals,))

    def verdict(low, high):
        return gain_of(row(110, {"perf_throughput": (low, high)}), row(82, {}), 0, "perf_throughput").verdict

    assert (verdict(83, 146), verdict(105, 115)) == ("no difference", "better")


def test_a_default_that_does_as_well_close_to_the_limit_is_not_called_slower(user, tritune, checkpoint):
    def figures(number, load):
        p99 = 99.0 if (number, load) == (0, 2) else 20.0
        return {"perf_throughput": 100.0 * load, "perf_latency_p99": p99}

    stored = Checkpoint(checkpoint(variants=2, loads=2, bend=with_metrics(figures)), print)
    firsts = list(stored.measurements.values())
    stored.save([replace(one, key=f"{one.key}-{n}", role="confirm", repeat=n) for one in firsts for n in (1, 2)])
    stored.close()
    found = decided(user, tritune, "--latency-budget", "100")
    assert "the default does as well only close to a limit" in found["headline"]
    assert "With 2 clients at once, the default reached 200.0 inferences/s" in user.summary_pdf()[0]


def test_a_variant_that_spells_out_the_default_is_not_its_rival():
    grid = {"max_batch_size": [8], "instance_group": [[{"kind": "KIND_CPU", "count": count}] for count in (1, 2)]}
    swept = simulated_sweep.sweep(Unruly(), profile_models={"m": {"model_config_parameters": grid}}, concurrency=[1])
    result, ranking = swept.results[0], swept.results[0].rankings[0]
    assert [variant.models[0].instances for variant in ranking.twins] == [1]
    assert sorted(rows[0].point.variant.models[0].instances for rows in ranking.rivals) == [1, 2]
    twin = result.variants[next(iter(ranking.twins))].name
    assert swept.summary["decision"] == "keep_default" and twin not in swept.summary["best"]["tied_with"]
    assert swept.summary["best"]["variant"] == "m_config_default"


def test_a_lucky_twin_of_the_default_is_named_and_exported_as_the_default(user, tritune, checkpoint):
    lucky = with_metrics(lambda number, _: {"perf_throughput": 100.0 + 20 * number})
    folder = checkpoint(variants=2, loads=1, bend=lambda *given: replace(lucky(*given), placement={"m": "1:GPU"}))
    stored = Checkpoint(folder, print)
    default, other = stored.variants.values()
    twin = replace(default.variant, models=(replace(default.variant.models[0], key="twin"),))
    stored.save([replace(other, variant=twin, configs=default.configs, changes=({},))])
    stored.close()
    found = decided(user, tritune)
    assert (found["decision"], found["best"]["variant"]) == ("keep_default", "m_config_default")
    assert "m_config_0 only spells out the default config" in user.summary_pdf()[0]


def test_page_one_says_what_was_measured_in_plain_words(user, tritune, checkpoint):
    checkpoint(variants=12, loads=8)
    tritune("report", "--latency-budget", "100")
    page = user.summary_pdf()[0]
    assert re.search(r"Date \d{4}-\d\d-\d\d", page) and "1 x Sim A (16.0 GB), and 8 cores of Simulated CPU" in page
    assert "Triton 2.51.0, perf_analyzer 2.51.0" in page and "closed-loop test" in page
    assert "rests on 500 requests" in page and "96 measurements covered 12 configs" in page
    text = " ".join([*user.summary_pdf(), *user.detailed_pdf(user.best()["variant"])])
    assert not re.findall(
        r"(?i)\b(variants?|points?|slots?|subjects?|campaigns?|pareto|perf_latency\w*|infer/sec)\b|`", text
    )


@pytest.mark.parametrize(("budget", "status"), [(100, 0), (10, 1)])
def test_a_winner_can_be_required_and_the_results_are_written_either_way(user, tritune, checkpoint, budget, status):
    checkpoint()
    output = tritune("report", "--require-winner", "--latency-budget", budget, "--skip-detailed-reports", status=status)
    assert ("A winner is required" in output) == bool(status) == (user.best() is None)
