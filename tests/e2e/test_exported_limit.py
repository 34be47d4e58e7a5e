"""On a real Triton, a winner with smaller batches than its default's size still takes a request of that size."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import sleeper
from tests.support.triton import own_triton

ONE_INSTANCE = {"run_config_search_mode": "brute", "run_config_search_max_instance_count": 1}


def send(server, items, model="m"):
    tensor = {"name": "IN", "datatype": "FP32", "shape": [items, 4], "data": [1] * 4 * items}
    return server.ask(f"models/{model}/infer", {"inputs": [tensor]})


def largest_batch_of_a_burst(server, model="m"):
    with ThreadPoolExecutor(24) as clients:
        assert all(clients.map(lambda _: send(server, 1, model), range(72)))
    return max(one["batch_size"] for one in server.ask(f"models/{model}/stats")["model_stats"][0]["batch_stats"])


def test_a_preferred_size_limits_batches_only_without_a_queue_delay(user):
    for name, delay in (("prompt", 0), ("delayed", 100)):
        batcher = f"dynamic_batching {{ preferred_batch_size: 2 max_queue_delay_microseconds: {delay} }}"
        sleeper(user.models, name, extra=batcher, own_ms=20)
    with own_triton(user.models) as server:
        assert largest_batch_of_a_burst(server, "prompt") == 2
        assert largest_batch_of_a_burst(server, "delayed") > 2


def test_the_exported_winner_keeps_to_its_batch_limit_and_takes_the_defaults_largest_request(user):
    sleeper(user.models, own_ms=20, cliff_at=4, cliff=6)
    ranges = {"run_config_search_min_model_batch_size": 4, "run_config_search_max_model_batch_size": 8}
    printed = user.profile(**ONE_INSTANCE, **ranges, concurrency=16)

    best = user.best()
    assert (best["max_batch_size"], best["batch_limit"]) == (8, 4)
    assert (user.column("Max Batch Size")[0], user.column("Batch Limit")[0]) == ("8", "4")
    assert ("8", "4") in {(row["max_batch_size"], row["batch_limit"]) for row in user.rows("measurements.csv")}
    assert "dynamic batching of up to 4 items" in " ".join(printed.split()) and "Check your clients" not in printed
    with own_triton(user.folder / "best_model_repository") as server:
        assert largest_batch_of_a_burst(server) == 4
        assert send(server, 8)["outputs"][0]["shape"] == [8, 4]


@pytest.mark.long
def test_the_search_continues_below_a_batch_that_crashes_and_keeps_the_defaults_size(user):
    sleeper(user.models, own_ms=20, crash_above=4)
    ranges = {"run_config_search_min_model_batch_size": 4, "run_config_search_max_model_batch_size": 8}
    user.profile(**ONE_INSTANCE, **ranges, concurrency=16)
    assert (user.best()["max_batch_size"], user.best()["batch_limit"]) == (8, 4)


@pytest.mark.long
def test_the_size_falls_where_the_default_has_no_room_to_load(user):
    sleeper(user.models, own_ms=20, memory=4)
    ranges = {"run_config_search_min_model_batch_size": 4, "run_config_search_max_model_batch_size": 8}
    user.profile(**ONE_INSTANCE, **ranges, concurrency=16)
    assert user.best()["max_batch_size"] == 4
