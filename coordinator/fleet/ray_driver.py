"""Has Ray keep one agent on each GPU, or on each node of a cluster without GPUs. Run as a child of the coordinator.

It reads its orders as a line of JSON, reports on standard output, and ends when its standard input closes.
"""

import json
import logging
import os
import select
import sys
from typing import Any

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_POLL_S = 1.0


class Keeper:
    """Keeps one agent running, as a Ray actor.

    Ray restarts it when its worker or node dies, and it restarts its agent.
    """

    def __init__(self, key: str) -> None:
        self._key = key
        self._agent: Any = None
        self._address = ""

    def address(self) -> str:
        import socket
        import subprocess
        import tempfile

        if self._agent is None or self._agent.poll() is not None:
            host = ray.util.get_node_ip_address()
            gpus = "-gpu" + ",".join(map(str, ids)) if (ids := ray.get_gpu_ids()) else ""
            with tempfile.NamedTemporaryFile("w") as key_file:
                key_file.write(self._key)
                key_file.flush()
                options = [
                    f"--listen={host}:0",
                    f"--key={key_file.name}",
                    f"--name={socket.gethostname()}-{host}{gpus}",
                ]
                command = [sys.executable, "-m", "tritune.agent", "serve", "--child", *options]
                self._agent = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd="/"
                )
                line = self._agent.stdout.readline()
            if " is listening on " not in line:
                raise RuntimeError(f"it does not start on {host}. Install tritune in Ray's Python there.")
            self._address = line.split()[-1]
        return self._address


def _tell(**message: str) -> None:
    print("\ntritune " + json.dumps(message), flush=True)


def _places() -> dict[str, dict[str, Any]]:
    """Returns a name and the actor options for each agent that the cluster has room for."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if gpus := int(sum(node["Resources"].get("GPU", 0) for node in nodes)):
        return {f"gpu {index}": {"num_gpus": 1} for index in range(gpus)}
    # A head node is often given no CPUs, to keep work off it.
    workers = [node["NodeID"] for node in nodes if node["Resources"].get("CPU")]
    return {node: {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)} for node in workers}


def _sends_token() -> bool:
    """Returns whether Ray's token authentication is on here. Its default depends on the release."""
    try:
        from ray._private.authentication.authentication_utils import is_token_auth_enabled
    except ImportError:
        return os.environ.get("RAY_AUTH_MODE", "").lower() == "token"
    return bool(is_token_auth_enabled())


def main() -> None:
    orders = json.loads(sys.stdin.readline())
    try:
        _tell(authentication="token" if _sends_token() else "")
        ray.init(address=orders["address"], log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises many kinds for a wrong address or version.
        _tell(error=str(error).strip() or type(error).__name__)
        return
    _tell(connected="")
    keeper: Any = ray.remote(num_cpus=0, max_restarts=-1)(Keeper)
    actors: dict[str, Any] = {}
    calls: dict[str, Any] = {}
    told: dict[str, str] = {}
    while not select.select([sys.stdin], [], [], _POLL_S if told else _POLL_S / 5)[0]:
        places = _places()
        for name in [name for name in actors if name not in places and not name.startswith("gpu")]:
            ray.kill(actors.pop(name))
            del calls[name]
        for name in [name for name in places if name not in actors][: orders["most"] - len(actors)]:
            actors[name] = keeper.options(**places[name]).remote(orders["key"])
            calls[name] = actors[name].address.remote()
        for name, call in calls.items():
            if not ray.wait([call], timeout=0)[0]:
                continue
            try:
                address = ray.get(call)
                if told.get(name) != address:
                    _tell(actor=name, address=address)
                told[name] = address
            except ray.exceptions.RayTaskError as error:
                if told.get(name) != "failed":
                    _tell(note=f"Ray cannot start an agent: {error.cause}")
                told[name] = "failed"
            except ray.exceptions.RayError:  # It is being restarted.
                pass
            calls[name] = actors[name].address.remote()
    ray.shutdown()


if __name__ == "__main__":
    main()
