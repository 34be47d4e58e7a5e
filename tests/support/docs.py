"""The checkout as a user meets it: its pages, and the wheel that it builds."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = ("proto", "common", "agent", "coordinator", "library")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def build_wheel(folder):
    """It is built from a copy, as building leaves files behind."""
    for name in (*FOLDERS, "pyproject.toml", "README.md", "LICENSE"):
        (shutil.copytree if name in FOLDERS else shutil.copy)(ROOT / name, folder / name)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return next(folder.glob("dist/*.whl"))
