"""Removes one container when its standard input closes: when the agent is done with it, or has been killed."""

import contextlib
import sys

import docker

if __name__ == "__main__":
    sys.stdin.buffer.read()
    with contextlib.suppress(docker.errors.NotFound):
        docker.from_env().api.remove_container(sys.argv[1], v=True, force=True)
