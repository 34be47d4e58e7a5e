"""Finds the Python that runs models under the embedded Triton."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tritune.common.errors import RunError

VARIABLE = "TRITUNE_MODEL_PYTHON"
_QUESTION = """
import json, site, sys, sysconfig
packages = site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])
folders = [sysconfig.get_config_var("LIBDIR"), sys.base_prefix + "/lib", "/usr/lib/x86_64-linux-gnu", "/usr/lib64"]
print(json.dumps(["%d.%d" % sys.version_info[:2], packages, folders]))
"""


@dataclass(frozen=True)
class ModelPython:
    executable: str
    version: str
    packages: tuple[str, ...]
    library: Path  # The shared libpython that the stub loads.


def find(versions: Collection[str]) -> ModelPython:
    """Returns a Python that can run models.

    It prefers the one that runs tritune, so that models see the packages installed beside it.
    """
    chosen = os.environ.get(VARIABLE)
    others = (shutil.which(f"python{version}") for version in sorted(versions, reverse=True))
    reasons = []
    for executable in [chosen] if chosen else [sys.executable, *filter(None, others)]:
        try:
            answer = subprocess.run([executable, "-I", "-c", _QUESTION], capture_output=True, timeout=30, check=True)
        except (OSError, subprocess.SubprocessError):
            reasons.append(f"{executable} does not run")
            continue
        version, packages, folders = json.loads(answer.stdout)
        libraries = [Path(folder) / f"libpython{version}.so.1.0" for folder in folders if folder]
        library = next((path for path in libraries if path.exists()), None)
        if version not in versions:
            reasons.append(f"{executable} is Python {version}, which has no numpy 1")
        elif library is None:
            reasons.append(f"{executable} has no shared library (on Debian: apt install libpython{version})")
        else:
            return ModelPython(executable, version, tuple(packages), library)
    raise RunError(
        f"The embedded Triton needs Python {' or '.join(sorted(versions))} with a shared libpython, but "
        f"{reasons[0]}. Put such a Python on PATH or name it in {VARIABLE}, or use a tritonserver of your own."
    )
