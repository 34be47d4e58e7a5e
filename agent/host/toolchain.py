"""Which tritonserver and perf_analyzer to run: those given, those on PATH, or the embedded ones."""

import functools
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tritune.agent.host import model_python, runtime
from tritune.agent.host.plain_path import plain_path
from tritune.common.errors import InputError, RunError

_log = logging.getLogger(__name__)
_USUAL_INSTALL = Path("/opt/tritonserver")
_PACKAGE_FOLDERS = ("lib*/python*/*-packages/", "")


@dataclass(frozen=True)
class Program:
    path: str
    environment: dict[str, str] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()
    version: str = ""  # Empty for a tritonserver that must be started to tell.
    install: str = ""  # The folder with lib/libtritonserver.so, if known.
    note: str = ""
    folder: str = ""  # Where it runs, if not in the slot's.


def perf_analyzer(given: str) -> Program:
    path = _locate(given, "perf_analyzer")
    environment = {}
    if path is None:
        root = runtime.binaries(_log.info)
        path = str(root / "bin/perf_analyzer")
        environment = {"LD_LIBRARY_PATH": search_path("LD_LIBRARY_PATH", runtime.client_library_path(root))}
    path = _behind_wrapper(path)
    version = _perf_analyzer_version(path, os.stat(path).st_mtime_ns, environment.get("LD_LIBRARY_PATH"))
    return Program(path, environment, version=version)


def tritonserver(given: str) -> Program:
    path = _locate(given, "tritonserver")
    if path is None:
        return _embedded_tritonserver()
    folders = (Path(path).resolve().parent.parent, _USUAL_INSTALL)
    install = next((str(folder) for folder in folders if (folder / "lib/libtritonserver.so").exists()), "")
    return Program(path, install=install)


def search_path(variable: str, first: Iterable[Path]) -> str:
    return os.pathsep.join(filter(None, [*map(str, first), os.environ.get(variable)]))


def with_user_environment(program: Program, user: dict[str, str]) -> dict[str, str]:
    """Returns the program's environment merged with the user's.

    The user's variables win, but must not hide the folders without which the embedded runtime cannot start.
    """
    merged = {**program.environment, **user}
    for name in ("PATH", "LD_LIBRARY_PATH"):
        if name in user and name in program.environment:
            merged[name] = program.environment[name] + os.pathsep + user[name]
    return merged


def _behind_wrapper(path: str) -> str:
    """pip installs a Python script that runs the real program, and then exits with 0 whatever has happened."""
    with open(path, "rb") as file:
        if not re.search(rb"(?s)^#!.*perf_analyzer\.cli", file.read(4096)):
            return path
    prefix = Path(path).resolve().parent.parent
    found = (one for folder in _PACKAGE_FOLDERS for one in prefix.glob(f"{folder}perf_analyzer/bin/perf_analyzer"))
    return str(next(found, path))


def _locate(given: str, name: str) -> str | None:
    found = shutil.which(os.path.expanduser(given or name))
    if found is None and given not in ("", name):
        option = "--triton-server-path" if name == "tritonserver" else "--perf-analyzer-path"
        raise InputError(f"'{given}' is not a program on the agent's host. Mend {option}, or leave it out.")
    return os.path.abspath(found) if found else None


@functools.cache
def _embedded_tritonserver() -> Program:
    python = model_python.find(runtime.NUMPY)
    root = runtime.binaries(_log.info)
    install = runtime.install_folder(root, python)
    folders = (root, install, runtime.model_venv(install, python), python.library.parent)
    root, install, venv, libpython = map(plain_path, folders)
    environment = {
        "PATH": search_path("PATH", [venv / "bin"]),
        "LD_LIBRARY_PATH": search_path("LD_LIBRARY_PATH", [*runtime.client_library_path(root), libpython]),
    }
    arguments = (f"--backend-directory={install / 'backends'}", f"--cache-directory={install / 'caches'}")
    note = f"{runtime.LIMITS} Models run on {python.executable}, with numpy 1."
    return Program(str(root / "bin/tritonserver"), environment, arguments, runtime.TRITON_VERSION, str(install), note)


@functools.cache
def _perf_analyzer_version(path: str, _modified: int, library_path: str | None) -> str:
    environment = {**os.environ, **({"LD_LIBRARY_PATH": library_path} if library_path else {})}
    try:
        done = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=20, env=environment)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"{path} does not run: {error}. Give another with --perf-analyzer-path.") from None
    output = done.stdout + done.stderr
    if match := re.search(r"Version (\S+)(?: \((commit \w+)\))?", output):
        # The builds on pip all call themselves 0.0.0.
        records = (
            one for packages in Path(path).resolve().parents[2:3] for one in packages.glob("perf_analyzer-*.dist-info")
        )
        packaged = next((one.name.removesuffix(".dist-info").partition("-")[2] for one in records), None)
        return match[1] if match[1] != "0.0.0" else packaged or match[2] or match[1]
    if done.returncode == 127 or re.search("not found|error while loading|Traceback", output):
        raise RunError(f"{path} does not run: {output.strip()[:300]}. Give another with --perf-analyzer-path.")
    return "unknown"
