"""What sweeps measure, in order. After a change that is meant to alter that, and that the benchmarks bear out:

python scripts/trace_proposals.py NAME > tests/traces/NAME.txt
"""

from pathlib import Path

import pytest
from trace_proposals import trace

TRACES = Path(__file__).parents[1] / "traces"


@pytest.mark.parametrize("name", ["brute", "ensemble", "ensemble-budget", "shared-device", "poisson"])
def test_a_sweep_measures_what_it_did(name):
    assert trace(name) == (TRACES / f"{name}.txt").read_text()
