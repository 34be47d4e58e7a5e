"""perf_analyzer 2.60, laid out as pip installs it. It needs glibc 2.38, which an older host gets from conda-forge."""

import platform
import shutil
import subprocess
import sys
import zipfile

import pytest

from tritune.agent.host import runtime

VERSION = "2.60.0"
_PACKAGES = "lib/python3/site-packages"


def install():
    """Returns the path of pip's wrapper."""
    needs_loader = [*map(int, platform.libc_ver()[1].split("."))] < [2, 38]
    if needs_loader and not shutil.which("micromamba"):
        pytest.skip(f"perf_analyzer {VERSION} needs glibc 2.38, or micromamba to fetch it")

    def build(folder):
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--platform=manylinux_2_38_x86_64"]
        subprocess.run([sys.executable, "-m", "pip", *download, f"perf-analyzer=={VERSION}"], cwd=folder, check=True)
        zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / _PACKAGES)
        program = folder / _PACKAGES / "perf_analyzer/bin/perf_analyzer"
        program.chmod(0o755)
        if needs_loader:
            _give_loader(program, folder / "conda")
        wrapper = folder / "bin/perf_analyzer"
        wrapper.parent.mkdir()
        find = f"import pathlib, sys; sys.path.append(str(pathlib.Path(__file__).parents[1] / {_PACKAGES!r}))"
        wrapper.write_text(f"#!/usr/bin/env python3\n{find}\nfrom perf_analyzer.cli import main\nsys.exit(main())\n")
        wrapper.chmod(0o755)

    return runtime._install_once(f"test-perf-analyzer-{VERSION}", build) / "bin/perf_analyzer"


def _give_loader(program, conda):
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", conda, "--channel", "conda-forge"]
    subprocess.run([*create, "sysroot_linux-64=2.39", "libstdcxx"], check=True)
    libraries = program.with_name("lib")
    libraries.mkdir()
    glibc = conda / "x86_64-conda-linux-gnu/sysroot/lib64"
    for path in (
        glibc / "ld-linux-x86-64.so.2",
        glibc / "libc.so.6",
        glibc / "libm.so.6",
        conda / "lib/libstdc++.so.6",
    ):
        shutil.copy(path, libraries)
    shutil.rmtree(conda)
    program.rename(libraries / "perf_analyzer")
    search = '"$lib:/lib/x86_64-linux-gnu:/usr/lib64"'
    start = f'exec "$lib/ld-linux-x86-64.so.2" --library-path {search} "$lib/perf_analyzer" "$@"'
    program.write_text(f'#!/bin/sh\nlib="$(dirname "$0")/lib"\n{start}\n')
    program.chmod(0o755)
