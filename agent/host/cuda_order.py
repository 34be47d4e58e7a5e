"""Run as a script, it prints the GPUs' UUIDs in CUDA's order, which puts the fastest first. NVML goes by their bus.

It is a process of its own, as CUDA reads its variables once, and must not stay loaded in an agent.
"""

import ctypes
import sys
import uuid


def main() -> int:
    cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return 1
    for index in range(count.value):
        device, identity = ctypes.c_int(), ctypes.create_string_buffer(16)
        if cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid(identity, device):
            return 1
        print(f"GPU-{uuid.UUID(bytes=identity.raw)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
