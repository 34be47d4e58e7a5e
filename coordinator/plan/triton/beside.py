"""What a model uses from outside its own folder: files beside it, an execution environment, and PYTHONPATH."""

import copy
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from tritune.common import model_config
from tritune.common.tree import LEVELS_ABOVE
from tritune.common.trial import Server
from tritune.coordinator.config.output_paths import is_model
from tritune.coordinator.plan.files import Beside, Bundle, Source, walk
from tritune.coordinator.plan.triton.mentions import Mentions
from tritune.coordinator.plan.triton.parts import Part
from tritune.coordinator.plan.triton.repository import Repository

_FROM_THE_MODEL = re.compile(r"""\$\$TRITON_MODEL_DIRECTORY(/[^\s"']*)""")
_NO_MODELS_FILES = (".md", ".log", "__pycache__")


def find(parts: Sequence[Part], repository: Repository, server: Server, bundle: Bundle) -> Beside:
    """Finds what the models use, and adds to the bundle what has to travel."""
    mentions, environments, names = Mentions(), set(), {part.name for part in parts}
    for part in parts:
        mentions.add(part.mentions)
        mentions.texts |= {part.name + text for text in part.mentions.texts}  # As in its folder's path + "_assets".
        values = f"{model_config.render(part.config)} {part.options.tune} {part.options.model_config_parameters}"
        environments |= {path for path in _environments(repository.path, part.name, values) if _top(path) not in names}
    others = repository.entries - names - set(map(_top, environments))
    used = _used_entries(repository.path, others, mentions) if mentions.leaves_its_folder else []
    paths = (*used, *sorted(environments))
    python_path = server.environment.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    hashes = (*_add_trees(Bundle(), repository.path, paths), *_python_path_trees(python_path, mentions))
    loose = (name for name in others - set(used) if name[0] != "." and not name.lower().endswith(_NO_MODELS_FILES))
    unnamed = (
        sorted(name for name in loose if not is_model(repository.path / name))
        if mentions.reaches_the_repository
        else []
    )
    goes_further = any(text.count("../") > 2 for text in mentions.texts if "$$" not in text)
    may_lack = mentions.reaches_the_repository and (bool(unnamed) or not paths or goes_further)
    # On this host an environment is used where it lies.
    trees = _add_trees(bundle, repository.path, used if server.local_repository else paths)
    return Beside(paths, hashes, trees, tuple(unnamed) if may_lack else None)


def _top(path: str) -> str:
    return path.partition("/")[0]


def _used_entries(folder: Path, names: Collection[str], mentions: Mentions) -> list[str]:
    """Returns the names in a folder that the model mentions, and those that these mention in turn."""
    mentions, used = copy.deepcopy(mentions), set[str]()
    while found := mentions.among(names) - used:
        used |= found
        mentions.read_files(path for path in sources(folder, found).values() if isinstance(path, Path))
    return sorted(used)


def _environments(repository: Path, model: str, text: str) -> list[str]:
    """Returns what a config's parameters name through the model's folder, as paths from the repository."""
    paths = {posixpath.normpath(model + tail) for tail in _FROM_THE_MODEL.findall(text)}
    outside = (path for path in paths if posixpath.basename(path) not in (".", ".."))
    return sorted(path for path in outside if level_of(path) <= LEVELS_ABOVE and (repository / path).exists())


def level_of(path: str) -> int:
    """Returns how many folders above the repository a path starts."""
    return path.split("/").count("..")


def sources(folder: Path, paths: Iterable[str]) -> dict[str, Source | None]:
    found: dict[str, Source | None] = {}
    for path in paths:
        if (folder / path).is_dir():
            found |= {path: None, **dict(walk(folder / path, f"{path}/", is_strict=False))}
        elif (folder / path).is_file():
            found[path] = folder / path
    return found


def _add_trees(bundle: Bundle, repository: Path, paths: Collection[str]) -> tuple[str, ...]:
    """Adds the files, and returns a tree for the repository and for each folder above it, as far as one has any."""
    trees = []
    for level in range(max(map(level_of, paths), default=-1) + 1):
        own = [path.removeprefix("../" * level) for path in paths if level_of(path) == level]
        trees.append(bundle.add_tree(sources(repository / ("../" * level), own)))
    return tuple(trees)


def _python_path_trees(python_path: str, mentions: Mentions) -> list[str]:
    """Returns a hash of the modules that the model takes from each folder, so that an edit is measured again.

    They do not travel, as PYTHONPATH has paths on the agent's host. Installed packages are too many to watch.
    """
    trees = []
    for folder in (Path(path) for path in python_path.split(os.pathsep) if path):
        names = os.listdir(folder) if os.access(folder, os.R_OK) and folder.is_dir() else []
        if not any(name.endswith(".dist-info") for name in names):
            imports = Mentions(modules=mentions.modules)
            found = sources(folder, _used_entries(folder, [n for n in names if _holds_code(folder / n)], imports))
            code = {path: source for path, source in found.items() if path.endswith(".py")}
            trees += [Bundle().add_tree(code)] if code else []
    return trees


def _holds_code(path: Path) -> bool:
    return path.suffix == ".py" or (path.is_dir() and any(path.glob("*.py")))
