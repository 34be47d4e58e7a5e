"""What a remote Triton served before we changed it. It is on disk first, so that even SIGKILL can be undone."""

import json
import os

from filelock import FileLock, Timeout

from tritune.common import model_config
from tritune.common.about import cache_dir
from tritune.common.digest import digest
from tritune.common.errors import RunError
from tritune.common.model_config import ModelConfig

_LOCK_WAIT_S = 5


class Journal:
    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self._path = cache_dir() / "remote" / f"{digest(endpoint.replace('localhost', '127.0.0.1'))}.json"
        self._lock = FileLock(self._path.with_suffix(".lock"), thread_local=False)
        self.originals: dict[str, ModelConfig | None] = {}  # None for a model that was not loaded.
        self.touched: list[str] = []

    def acquire(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=_LOCK_WAIT_S)
        except Timeout:
            raise RunError(f"Another tritune is using or restoring {self._endpoint}. Wait until it ends.") from None
        if self._path.exists():
            saved = json.loads(self._path.read_text())
            self.originals = {name: text and model_config.parse(text) for name, text in saved["originals"].items()}
            self.touched = saved["touched"]

    def release(self) -> None:
        self._lock.release(force=True)

    def begin(self, originals: dict[str, ModelConfig | None]) -> None:
        self.originals, self.touched = originals, []

    def touch(self, name: str) -> None:
        if name in self.touched:
            return
        self.touched.append(name)
        texts = {model: config and model_config.render(config) for model, config in self.originals.items()}
        partial = self._path.with_suffix(".partial")
        with partial.open("w") as file:
            json.dump({"originals": texts, "touched": self.touched}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path)

    def clear(self) -> None:
        self.originals, self.touched = {}, []
        self._path.unlink(missing_ok=True)
