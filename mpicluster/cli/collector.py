"""Python's garbage collector takes a quarter of the time over many records, and frees none."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused_collector() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
