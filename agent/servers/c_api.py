"""Triton inside perf_analyzer. A plain server first loads and checks each variant, as perf_analyzer cannot."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from tritune.agent.host import process, toolchain
from tritune.agent.servers.local import LocalLauncher
from tritune.common.errors import InputError


class CApiLauncher(LocalLauncher):
    async def hand_over(self) -> None:
        await self.stop()
        self.metrics_url = ""

    def perf_analyzer(self) -> toolchain.Program:
        environment = self.environment()
        folders = (one.get("LD_LIBRARY_PATH") for one in (environment, self._perf_analyzer.environment))
        if library_path := os.pathsep.join(filter(None, folders)):
            environment["LD_LIBRARY_PATH"] = library_path
        arguments = (
            "--service-kind=triton_c_api",
            f"--triton-server-directory={self._triton.install}",
            f"--model-repository={self.slot.repository}",
        )
        return replace(
            self._perf_analyzer, environment=environment, arguments=arguments, folder=str(self._working_folder())
        )

    def processes(self) -> Sequence[psutil.Process]:
        return super().processes() or [child for pid in list(self.slot.clients) for child in process.descendants(pid)]

    def _find_triton(self) -> toolchain.Program:
        install = self.server.install_path
        beside = Path(install, "bin/tritonserver")
        triton = toolchain.tritonserver(self.server.triton_path or (str(beside) if install and beside.exists() else ""))
        triton = replace(triton, install=install or triton.install)
        if not triton.install or not Path(triton.install, "lib/libtritonserver.so").exists():
            raise InputError(
                f"The c_api mode needs lib/libtritonserver.so, which '{triton.install or triton.path}' lacks. "
                "Give the folder that holds lib/ as --triton-install-path."
            )
        return triton
