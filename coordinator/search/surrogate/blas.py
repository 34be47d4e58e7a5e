"""Keeps BLAS on one thread.

The search's matrices are small, so more threads only spin, on cores that a measurement may need.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    with _libraries().limit(limits=1, user_api="blas"):
        yield


@functools.cache
def _libraries() -> ThreadpoolController:
    importlib.import_module("scipy.linalg")  # SciPy has a BLAS of its own, which is found only once it is loaded.
    return ThreadpoolController()
