"""Real tritune processes for tests and benchmarks. Only what carries our own mark is ever ended."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
import uuid

import psutil

MARK = "TRITUNE_TEST_MARK"


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s in vain."
        time.sleep(0.1)
    return result


class Marked:
    """An environment by which everything that is started in it can be found again."""

    def __init__(self):
        self.environment = os.environ | {MARK: uuid.uuid4().hex}

    def alive(self, name=""):
        return [
            one
            for one in psutil.process_iter(["cmdline", "environ", "name", "status"])
            if (one.info["environ"] or {}).get(MARK) == self.environment[MARK] and one.info["name"].startswith(name)
            if one.info["status"] != psutil.STATUS_ZOMBIE
        ]

    def agents(self):
        """Uses the command lines as they were listed, as a process may be gone by the time it is asked."""
        return [one for one in self.alive() if "tritune.agent" in (one.info["cmdline"] or ())]

    def kill_all(self):
        """Guards are left to clean up after the rest."""
        for one in self.alive():
            with contextlib.suppress(psutil.Error):
                if not any(word.endswith("guard.py") for word in one.cmdline()):
                    one.kill()


class Child:
    """A process whose output goes to a file that can be read while it runs."""

    def __init__(self, command, environment=None, folder=None):
        self._log = tempfile.NamedTemporaryFile("w")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )
        self.pid = self.process.pid

    def output(self):
        with open(self._log.name, errors="replace") as file:
            return file.read()

    def wait_for_text(self, text, count=1, seconds=90):
        wait_for(lambda: self.output().count(text) >= count or self.process.poll() is not None, seconds)
        assert self.output().count(text) >= count, self.output()

    def finish(self, status=0, seconds=240):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        assert self.process.returncode == status, self.output()
        assert "Traceback (most" not in self.output(), self.output()
        return self.output()

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class Agent(Child):
    def __init__(self, state, name="agent", *arguments, listen="127.0.0.1:0", host=None, environment=None):
        command = [
            sys.executable,
            "-m",
            "tritune.agent",
            "serve",
            "--listen",
            listen,
            "--name",
            name,
            "--state-dir",
            state,
        ]
        super().__init__([*(host.prefix if host else []), *command, *arguments], environment)
        self.wait_for_text(" is listening on ", seconds=300)
        self.address = self.output().split(" is listening on ")[1].split()[0]
