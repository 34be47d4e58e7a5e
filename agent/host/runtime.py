"""Installs the embedded runtime: a real Triton and perf_analyzer, taken from NVIDIA's own wheels."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from tritune.agent.host.model_python import ModelPython
from tritune.common.about import cache_dir
from tritune.common.digest import digest, file_sha256
from tritune.common.errors import RunError

TRITON_VERSION = "2.51.0"
LIMITS = (
    f"The embedded Triton {TRITON_VERSION} has only the Python backend. For TensorRT, ONNX Runtime, PyTorch and "
    "the rest, run tritune in NVIDIA's Triton container, give --triton-server-path, or use "
    "--triton-launch-mode docker."
)
_OWN_TRITON = "Or put your own tritonserver and perf_analyzer on PATH."
_LIBRARIES = "nvidia_pytriton.libs"
_DOWNLOAD_TIMEOUT_S = 1800


@dataclass(frozen=True)
class Wheel:
    requirement: str
    platform: str
    sha256: str


SERVER = Wheel(
    "nvidia-pytriton==0.7.0",
    "manylinux_2_35_x86_64",
    "21f063ff93bb426d0c06b7a55e7eb9efcfe62c0dddd9a908e9877e18710128df",
)
CLIENT = Wheel(
    f"tritonclient=={TRITON_VERSION}",
    "manylinux1_x86_64",
    "c485bb0123bdf310f90bc8b03d3489b28df2ffed55b30c7eee0b795b48113d52",
)
# With numpy 2 this backend returns empty tensors, so models get a numpy 1 of their own.
NUMPY = {
    version: Wheel("numpy==1.26.4", "manylinux2014_x86_64", sha256)
    for version, sha256 in {
        "3.10": "ffa75af20b44f8dba823498024771d5ac50620e6915abac414251bd971b4529f",
        "3.11": "666dbfb6ec68962c033a450943ded891bed2d54e6755e35e5835d63f4f6931d5",
        "3.12": "675d61ffbfa78604709862923189bad94014bef562cc35cf61d3a07bba02a7ed",
    }.items()
}


def binaries(say: Callable[[str], None]) -> Path:
    """Returns the folder with bin/tritonserver, bin/perf_analyzer and lib/."""
    libc, libc_version = platform.libc_ver()
    if platform.machine() != "x86_64" or libc != "glibc" or [*map(int, libc_version.split("."))] < [2, 35]:
        raise RunError(
            f"The embedded Triton needs x86-64 Linux with glibc 2.35 or newer; this is {platform.machine()} with "
            f"{libc or 'another libc'} {libc_version}. Run tritune in NVIDIA's Triton container. {_OWN_TRITON}"
        )

    def build(folder: Path) -> None:
        say(f"Installing the embedded Triton {TRITON_VERSION} (70 MB, once for this user).")
        _unpack(SERVER, folder, ("pytriton/tritonserver/", f"{_LIBRARIES}/"))
        _unpack(CLIENT, folder, (f"tritonclient-{TRITON_VERSION}.data/data/bin/perf_analyzer",))
        (folder / "bin").mkdir()
        (folder / "lib").mkdir()
        for name in ("tritonserver", "perf_analyzer"):
            program = next(path for path in folder.rglob(f"bin/{name}") if path.is_file())
            program.chmod(0o755)
            _link(folder / "bin" / name, program)
        for name in ("libb64.so.0d", "libcudart.so.12", "libtritonserver.so", "libssl.so.3", "libcrypto.so.3"):
            _link(folder / "lib" / name, next((folder / _LIBRARIES).glob(f"{name.split('.')[0]}-*")))

    return _install_once(f"triton-{TRITON_VERSION}", build)


def client_library_path(root: Path) -> list[Path]:
    return [root / "lib", root / _LIBRARIES]


def install_folder(root: Path, python: ModelPython) -> Path:
    """Returns a folder laid out as /opt/tritonserver is, for one Python version, with numpy 1 beside it."""

    def build(folder: Path) -> None:
        source = root / "pytriton/tritonserver"
        shutil.copytree(source / "backends", folder / "backends")
        stub = source / "python_backend_stubs" / python.version / "triton_python_backend_stub"
        Path(shutil.copy(stub, folder / "backends/python")).chmod(0o755)
        _link(folder / "lib", root / "lib")
        _link(folder / "caches", source / "caches")
        _unpack(NUMPY[python.version], folder / "numpy", ("numpy",), python.version)

    return _install_once(f"backends-{TRITON_VERSION}-python{python.version}", build)


def model_venv(install: Path, python: ModelPython) -> Path:
    """Returns a virtual environment that has numpy 1, then PYTHONPATH, and then all the user's packages.

    The Python backend's stub takes its packages from the first python3 on PATH.
    """

    def build(folder: Path) -> None:
        _run([python.executable, "-m", "venv", "--without-pip", str(folder)], "make a virtual environment")
        (folder / f"lib/python{python.version}/site-packages/tritune.pth").write_text(search_order)

    # The stub ignores PYTHONPATH, and reads this file as ASCII.
    search_order = "".join(
        f"import os, site, sys; {statement}\n"
        for statement in (
            f"sys.path.append(os.fsdecode({os.fsencode(install / 'numpy')!r}))",
            "sys.path.extend(map(os.path.abspath, filter(None, os.environ.get('PYTHONPATH', '').split(':'))))",
            *(f"site.addsitedir(os.fsdecode({os.fsencode(path)!r}))" for path in python.packages),
        )
    )
    return _install_once(f"venv-{digest(os.fsencode(python.executable), python.version, search_order)}", build)


def _install_once(name: str, build: Callable[[Path], None]) -> Path:
    """Returns a cached folder, and builds it first if it is missing.

    It builds aside and renames, under a lock, so the folder is whole or absent even if a process is killed meanwhile.
    """
    final = cache_dir() / "runtime" / name
    if not final.is_dir():
        final.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(final.with_name(f"{name}.lock")):
            if not final.is_dir():
                for leftover in final.parent.glob(f"{name}.partial-*"):
                    shutil.rmtree(leftover, ignore_errors=True)
                partial = Path(tempfile.mkdtemp(prefix=f"{name}.partial-", dir=final.parent))
                build(partial)
                partial.chmod(0o755)
                partial.rename(final)
    return final


def _unpack(wheel: Wheel, folder: Path, prefixes: tuple[str, ...], python_version: str = "3.11") -> None:
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        archive = _download(wheel, Path(scratch), python_version)
        if file_sha256(archive) != wheel.sha256:
            raise RunError(
                f"The download of {wheel.requirement} does not have the expected hash, so it was not used. "
                f"Check pip's index and cache. {_OWN_TRITON}"
            )
        with zipfile.ZipFile(archive) as contents:
            contents.extractall(folder, [name for name in contents.namelist() if name.startswith(prefixes)])


def _download(wheel: Wheel, scratch: Path, python_version: str) -> Path:
    """Downloads a wheel and returns its path. It uses pip, so that the user's index, proxy and PIP_FIND_LINKS apply."""
    python = sys.executable
    if importlib.util.find_spec("pip") is None:
        _run([python, "-m", "venv", str(scratch / "pip")], "set up pip")
        python = str(scratch / "pip/bin/python")
    options = [
        "--no-deps",
        "--only-binary=:all:",
        "--platform",
        wheel.platform,
        "--python-version",
        python_version,
    ]
    command = [python, "-m", "pip", "download", "--quiet", "--dest", str(scratch), *options, wheel.requirement]
    _run(command, f"download {wheel.requirement}")
    return next(scratch.glob("*.whl"))


def _run(command: list[str], purpose: str) -> None:
    # A constraints file that pins numpy or tritonclient is about the user's packages, not about these.
    environment = {**os.environ, "PIP_CONSTRAINT": os.devnull, "PIP_REQUIRE_VIRTUALENV": "0"}
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_DOWNLOAD_TIMEOUT_S, env=environment)
    except subprocess.TimeoutExpired:
        raise RunError(f"Could not {purpose} within {_DOWNLOAD_TIMEOUT_S} s. {_OWN_TRITON}") from None
    if done.returncode:
        reason = (done.stderr or done.stdout or "no output").strip().splitlines()[-1]
        raise RunError(
            f"Could not {purpose} for the embedded Triton: {reason}\n"
            f"Without a network, point PIP_FIND_LINKS at a folder that holds the wheels. {_OWN_TRITON}"
        )


def _link(link: Path, target: Path) -> None:
    link.symlink_to(os.path.relpath(target, link.parent))
