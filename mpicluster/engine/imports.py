"""Importing Dask is most of a start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import yaml


@contextmanager
def fast_imports() -> Iterator[None]:
    """What is imported is no garbage, and Dask reads its defaults with the slow YAML parser."""
    safe_load = yaml.safe_load
    if yaml.__with_libyaml__:
        yaml.safe_load = partial(yaml.load, Loader=yaml.CSafeLoader)
    gc.disable()
    try:
        yield
    finally:
        yaml.safe_load = safe_load
        gc.freeze()
        gc.enable()
