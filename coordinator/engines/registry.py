"""The engines, by the name that a checkpoint stores."""

from tritune.coordinator.engines.engine import Engine
from tritune.coordinator.engines.triton.engine import TritonEngine

TRITON = "triton"
ENGINES: dict[str, Engine] = {TRITON: TritonEngine()}
