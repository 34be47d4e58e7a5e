"""A program that calls the command line's `main` keeps its own threads and signal handlers."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tritune.coordinator.cli import main


@pytest.fixture(autouse=True)
def command_line(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["tritune", "keygen", str(tmp_path)])
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def test_main_runs_in_a_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(main).result() == 0


def test_main_leaves_the_callers_handler_of_hang_ups():
    signal.signal(signal.SIGHUP, print)
    assert main() == 0 and signal.getsignal(signal.SIGHUP) is print


def test_a_hang_up_never_has_its_default_effect_once_the_program_has_begun(monkeypatch):
    set_handler, handlers = signal.signal, []
    monkeypatch.setattr(signal, "signal", lambda *given: handlers.append(given) or set_handler(*given))
    assert main() == 0 and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    assert (signal.SIGHUP, signal.SIG_DFL) not in handlers
