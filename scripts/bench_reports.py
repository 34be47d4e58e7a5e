"""The time for the summary and three detailed reports of 500 measurements, pictures included."""

import tempfile
from pathlib import Path

import harness
from tests.support.simulated import write_checkpoint

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_checkpoint(folder / "checkpoints", variants=50, loads=10)
        command = [*harness.TRITUNE, "report", "--latency-budget", "100"]
        whole = min(harness.timed(command, folder) for _ in range(3))
        assert len(list(folder.rglob("*.pdf"))) == 4
        bare = min(
            harness.timed([*command, "--skip-summary-reports", "--skip-detailed-reports"], folder) for _ in range(3)
        )
        print(f"tritune report takes {whole:.2f} s (target 3), of which the four PDFs take {whole - bare:.2f} s")
