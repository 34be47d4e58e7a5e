"""The engines, by the name that a checkpoint stores."""

from tritune.common.engines import TRITON
from tritune.coordinator.engines.engine import Engine
from tritune.coordinator.engines.servers.engine import ProgramEngine
from tritune.coordinator.engines.servers.programs import PROGRAMS
from tritune.coordinator.engines.triton.engine import TritonEngine

ENGINES: dict[str, Engine] = {TRITON: TritonEngine(), **{name: ProgramEngine(name) for name in PROGRAMS}}
