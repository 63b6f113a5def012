"""What it costs to find a stored result, against joblib.Memory."""

import pickle
import time
from collections.abc import Callable
from functools import partial
from statistics import median

from .trials import Figures, in_new_process, interleave, judge, middle, show

SMALL, ARRAY, NUMBERS = "small arguments, ms", "array of 1 GiB, ms", "a million numbers, ms"
SCALE = 2.5


def helper(value: float) -> float:
    return value * SCALE


def member(number: int, case: str, data: object = None) -> float:
    return helper(number) + len(case)


def _milliseconds(call: Callable[[], object], repeats: int) -> float:
    call()  # which stores it
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - began))
    return median(times)


def trial(name: str) -> Figures:
    import joblib
    import numpy

    import mpicluster

    numbers = numpy.random.default_rng(0).random(10**6).tolist()
    if name == "pickle.dumps":
        return {NUMBERS: _milliseconds(partial(pickle.dumps, numbers), 5)}
    is_ours = name == "mpicluster"
    store = mpicluster.checkpoint(folder=name) if is_ours else joblib.Memory(name, verbose=0).cache
    stored = store(member)
    return {
        SMALL: _milliseconds(partial(stored, 7, "wet"), 1000),
        ARRAY: _milliseconds(partial(stored, 7, "wet", numpy.ones(2**27)), 1),
        NUMBERS: _milliseconds(partial(stored, 7, "wet", numbers), 5 if is_ours else 1),
    }


def measure(repeats: int) -> None:
    names = ("mpicluster", "joblib", "pickle.dumps")
    results = interleave({name: partial(in_new_process, trial, name) for name in names}, repeats)
    show("A stored result is found", results)
    for figure, other, most in (SMALL, "joblib", 2), (ARRAY, "joblib", 1.2), (NUMBERS, names[2], 3):
        ratio = middle(results, "mpicluster", figure) / middle(results, other, figure)
        judge(f"{figure.removesuffix(', ms')}, over {other}", ratio, at_most=most)
