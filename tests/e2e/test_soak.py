import sys
from pathlib import Path

import pytest

from tests.support.processes import Child


@pytest.mark.long
def test_a_short_storm_loses_nothing(user):
    script = Path(__file__).parents[2] / "scripts/soak.py"
    assert "none lost or doubled" in Child([sys.executable, script, "--faults", "14"], user.environment).finish(
        seconds=480
    )
