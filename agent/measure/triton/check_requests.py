"""The requests of the output check. Each follows from its number alone, so every agent sends the same ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritune.agent.load.triton import tensors
from tritune.agent.load.triton.input_rows import InputRows
from tritune.agent.servers.triton_client import Tensor
from tritune.common.model_config import ModelConfig
from tritune.common.trial import Load, flag_values

# A model that mixes up a batch can be caught only with requests that differ. A shorter file is filled up to this.
_FEWEST_DIFFERENT = 4
_MOST_MADE_UP = 32
_FLOATS = ("FP16", "BF16", "FP32", "FP64")
_LETTERS = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz   ", np.uint8)


class CheckRequests:
    def __init__(
        self, load: Load, config: ModelConfig, rows: InputRows | None, usual: list[Tensor], may_vary: bool
    ) -> None:
        """`usual` is the request that is sent where there are no rows."""
        self._load, self._config, self._rows, self._usual = load, config, rows, usual
        source = next(iter(flag_values(load.flags, "input-data")), "random")
        self._is_random = source == "random"
        self.rows = rows.count if rows else int(source not in tensors.MADE_UP)
        if self._is_random:
            self.count = _MOST_MADE_UP if may_vary else 1
        else:
            self.count = max(self.rows, _FEWEST_DIFFERENT if may_vary and self.rows else 1)

    def request(self, number: int) -> list[Tensor]:
        request = self._usual
        if self._rows:
            row = self._rows.first_request(self._rows.checked_row(number % self.rows))
            request = tensors.request_of(self._load, self._config, row)
        if number < max(1, self.rows):
            return request
        chance = np.random.default_rng(number)
        keeps_text = bool(flag_values(self._load.flags, "string-data"))
        vary = _random_like if self._is_random else _shuffled
        return [
            (name, kind, data if kind == "BYTES" and keeps_text else vary(data, kind, chance).astype(data.dtype))
            for name, kind, data in request
        ]


def _random_like(data: NDArray[Any], kind: str, chance: np.random.Generator) -> NDArray[Any]:
    if kind == "BYTES":
        texts = [chance.choice(_LETTERS, len(text)).tobytes() for text in data.flat]
        return np.array(texts, object).reshape(data.shape)
    # 0 and 1 are valid as nearly any id, mask or count.
    return chance.random(data.shape) if kind in _FLOATS else chance.integers(0, 2, data.shape)


def _shuffled(data: NDArray[Any], kind: str, chance: np.random.Generator) -> NDArray[Any]:
    """The user's own values in another order are likely to be valid too."""
    if kind == "BYTES":
        texts = [b" ".join(chance.permutation(np.array(text.split(b" "), object))) for text in data.flat]
        return np.array(texts, object).reshape(data.shape)
    shuffled = chance.permutation(data.ravel()).reshape(data.shape)
    return shuffled * chance.uniform(0.5, 1.0, data.shape) if kind in _FLOATS else shuffled
