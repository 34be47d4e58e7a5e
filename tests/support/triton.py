"""A real Triton that tritune did not start."""

import contextlib
import json
import os
import urllib.error
import urllib.request

from tests.support.processes import Child, wait_for
from tritune.agent.host import toolchain
from tritune.agent.servers.local import free_ports


class Triton(Child):
    def __init__(self, repository, *flags, environment=None):
        program, ports = toolchain.tritonserver(""), free_ports(3)
        self.http, self.grpc, metrics = (f"127.0.0.1:{port}" for port in ports)
        self.metrics_url = f"http://{metrics}/metrics"
        words = [f"--model-repository={repository}", *flags]
        for service, port in zip(("http", "grpc", "metrics"), ports, strict=True):
            words += [f"--{service}-address=127.0.0.1", f"--{service}-port={port}"]
        variables = (environment or os.environ) | program.environment | {"PYTHONDONTWRITEBYTECODE": "1"}
        super().__init__([program.path, *program.arguments, *words], variables)
        self.wait_for_text("Started Metrics Service")

    def ask(self, path, body=None):
        """None where the server refuses."""
        request = urllib.request.Request(f"http://{self.http}/v2/{path}", body and json.dumps(body).encode())
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
                return json.loads(answer.read() or "{}")
        except urllib.error.HTTPError:
            return None


@contextlib.contextmanager
def own_triton(repository, *flags, environment=None):
    with Triton(repository, *flags, environment=environment) as server:
        wait_for(lambda: server.ask("health/live") is not None)
        yield server
