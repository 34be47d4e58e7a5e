"""Request logs, and the latencies that they must give."""

import json

import numpy as np

START = 1_700_000_000.25


def bursts(count, size, period_s, gap_s=0.001):
    return (period_s * np.arange(count)[:, None] + gap_s * np.arange(size)).ravel()


def write_log(path, times, inputs=None):
    """`inputs` gives a request's inputs from its number."""
    rows = ({"timestamp": START + t} | ({"inputs": inputs(n)} if inputs else {}) for n, t in enumerate(times))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def latencies_ms(times, service_ms):
    """At one instance without batching, each request starts when the one before it is done."""
    done = np.maximum.accumulate(1000 * times - service_ms * np.arange(len(times))) + service_ms * np.arange(
        1, len(times) + 1
    )
    return done - 1000 * times


def arrival_errors_ms(journal, times):
    """How far from its place in the log each request reached the model. Its first value is its number.

    Warm-ups send the same rows. The replay is where most follow their places by one and the same time.
    """
    moments, numbers = np.loadtxt(journal).T
    numbers = numbers.astype(int)
    shifts = moments - times[numbers]
    ordered = np.sort(shifts)
    counts = np.searchsorted(ordered, ordered + 0.02) - np.arange(len(ordered))
    usual = ordered[counts.argmax() + counts.max() // 2]
    errors = np.full(len(times), np.inf)
    np.minimum.at(errors, numbers, abs(shifts - usual))
    return 1000 * errors
