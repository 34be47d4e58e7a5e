"""The variables that gRPC reads as it starts."""

import contextlib
import os
from collections.abc import Iterator

# Its own log lines say nothing that our errors do not, and our children only exec.
_VARIABLES = {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0"}


@contextlib.contextmanager
def grpc_environment() -> Iterator[None]:
    """Sets those that the user has not set, and leaves a calling program's environment as it was."""
    added = {name: value for name, value in _VARIABLES.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
