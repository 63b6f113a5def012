"""Small tasks, against the same Dask with no supervisor."""

import time
from functools import partial

from .trials import Figures, in_new_process, interleave, judge, middle, show, until

TASKS, ROUNDS = 10_000, 5
RATE = "tasks per second"


def trial(name: str) -> Figures:
    from . import contenders

    with getattr(contenders, name)(2, 1) as client:
        client.gather(client.map(abs, range(-200, 0)))
        began = time.perf_counter()
        assert client.gather(client.map(abs, range(TASKS))) == list(range(TASKS))
        return {RATE: TASKS / (time.perf_counter() - began)}


def heads_memory(name: str) -> Figures:
    """After each round of tasks, which the record has grown by."""
    import psutil

    from . import contenders

    figures = {}
    with getattr(contenders, name)(2, 1) as client:
        for done in range(TASKS, ROUNDS * TASKS + 1, TASKS):
            client.gather(client.map(abs, range(done, done + TASKS)))
            until(
                lambda: (
                    not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
                )
            )
            memory = client.run_on_scheduler(lambda: psutil.Process().memory_info().rss)
            figures[f"{done:,}"] = memory / 2**20
    return figures


def measure(repeats: int) -> None:
    trials = {name: partial(in_new_process, trial, name) for name in ("mpicluster", "plain_dask")}
    results = interleave(trials, repeats)
    show(f"{TASKS:,} tasks on 2 x 1, with TLS", results)
    share = middle(results, "mpicluster", RATE) / middle(results, "plain_dask", RATE)
    judge("Throughput, of plain Dask's", share, at_least=0.95)
    memory = {name: [in_new_process(heads_memory, name)] for name in trials}
    show("The scheduler's MiB after so many tasks", memory)
