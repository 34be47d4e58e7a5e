"""Hosts as network namespaces, joined by veth pairs to a bridge in a namespace of its own. No route leads out."""

import contextlib
import functools
import shutil
import subprocess
import uuid
from dataclasses import dataclass


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@functools.cache
def is_allowed():
    name = f"tt-{uuid.uuid4().hex[:8]}"
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
        return False
    _ip("netns", "delete", name)
    return True


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    switch: str
    port: str

    @property
    def prefix(self):
        return ["ip", "netns", "exec", self.namespace]

    def link(self, up):
        """At the switch, so that packets vanish and neither end is told."""
        _ip("-n", self.switch, "link", "set", self.port, *(["master", "bridge0"] if up else ["nomaster"]))


@contextlib.contextmanager
def hosts(count):
    switch = f"tt-{uuid.uuid4().hex[:8]}"
    made = [Host(f"{switch}-{index}", f"10.77.0.{index + 1}", switch, f"port{index}") for index in range(count)]
    with contextlib.ExitStack() as stack:
        for name in (switch, *(host.namespace for host in made)):
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
        _ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge", "mcast_snooping", "0")
        for host in made:
            _ip(
                "-n",
                switch,
                "link",
                "add",
                host.port,
                "up",
                "type",
                "veth",
                "peer",
                "name",
                "eth0",
                "netns",
                host.namespace,
            )
            _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                _ip("-n", host.namespace, "link", "set", device, "up")
            host.link(True)
        yield made
