"""Made-up GPUs behind the NVML stand-in."""

import subprocess
import uuid
from pathlib import Path


class Gpus:
    def __init__(self, folder, *build_flags):
        folder.mkdir(exist_ok=True)
        source = Path(__file__).with_name("nvml_stub.c")
        subprocess.run(
            ["gcc", "-shared", "-fPIC", *build_flags, "-o", folder / "libnvidia-ml.so.1", source], check=True
        )
        self._state, self.devices = folder / "devices", []
        self.environment = {
            "LD_LIBRARY_PATH": str(folder),
            "NVML_STUB": str(self._state),
            "TRITUNE_LOCK_DIR": str(folder),
        }

    def add(self, name="Test-GPU", total=16000, used=1000, utilization=50, watts=100, parent=-1):
        identity = f"{'GPU' if parent < 0 else 'MIG'}-{uuid.uuid4()}"
        self.devices.append({"uuid": identity, "name": name, "total": total})
        self.set(-1, used=used, utilization=utilization, watts=watts, parent=parent, throttle=0, pid=0)
        return identity

    def follow_work(self, period_ms=167, only_polls=False):
        """From now on the readings follow the device time of sleeping models, with a driver's lag."""
        self.environment["NVML_STUB_WORK"] = str(self._state.with_name("work"))
        self.environment["NVML_STUB_PERIOD_MS"] = str(period_ms)
        self.environment |= {"NVML_STUB_ONLY_POLLS": "1"} if only_polls else {}

    def set(self, index, **readings):
        self.devices[index] |= readings
        partial = self._state.with_suffix(".new")
        partial.write_text("".join(" ".join(map(str, device.values())) + "\n" for device in self.devices))
        partial.replace(self._state)
