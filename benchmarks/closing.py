"""From `close()` until Slurm has the nodes back."""

import time
from functools import partial

from .trials import Figures, in_new_process, interleave, judge, output, show, until


def _spin() -> None:
    while True:
        pass


def trial(is_busy: bool, head: str) -> Figures:
    from distributed import Client

    from .contenders import ours

    cluster = ours(2, 8, head=head)
    client = Client(cluster)
    cluster.wait()
    futures = [client.submit(_spin, pure=False) for _ in range(16 * is_busy)]
    until(lambda: sum(map(len, client.call_stack().values())) >= len(futures), 0.2)
    began = time.perf_counter()
    cluster.close()
    until(lambda: not output("squeue", "--noheader", "--partition=compute"))
    return {"seconds": time.perf_counter() - began}


def measure(repeats: int) -> None:
    trials = {
        f"{state}, head={head}": partial(in_new_process, trial, state == "busy", head)
        for state in ("idle", "busy")
        for head in ("shared", "job")
    }
    results = interleave(trials, repeats)
    show("close() of 2 x 8", results)
    slowest = max(figures["seconds"] for rounds in results.values() for figures in rounds)
    judge("The slowest of all, in seconds", slowest, at_most=3)
