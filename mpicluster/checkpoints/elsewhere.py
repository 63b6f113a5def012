"""Traces the part of a checkpointed call that runs in another process."""

import os
import pickle
from typing import Any

from . import tracing
from .reach import reached_from
from .tracing import Trace


def call_traced(pickled: bytes, code: bytes, /, *args: Any, **kwargs: Any) -> tuple[Any, Trace]:
    """`code` is the digest under which the result will be stored. This process may have imported
    the user's modules at another time, and then only their files can vouch for the result."""
    function, trace = pickle.loads(pickled), Trace(os.getcwd())
    reached = reached_from(function)
    with tracing.with_caches(trace, reached.caches):
        value = function(*args, **kwargs)
    if reached.imports_unknown or reached.digest != code:
        trace.read_own_modules()
    return value, trace
