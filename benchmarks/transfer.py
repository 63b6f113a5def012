"""What TLS costs when a large result moves between two nodes."""

import time
from functools import partial
from statistics import median

from .start import CPU, SECONDS, cpu_seconds
from .trials import Figures, in_new_process, interleave, middle, show

CHUNKS, CHUNK_BYTES = 8, 2**27


def trial(name: str, tls: bool) -> Figures:
    import numpy
    from distributed import wait

    from . import contenders

    with getattr(contenders, name)(2, 1, tls) as client:
        source, target = client.nthreads()
        seconds, cpu = [], []
        for _ in range(3):
            sizes = [CHUNK_BYTES // 8] * CHUNKS
            chunks = client.map(numpy.ones, sizes, workers=source, pure=False)
            wait(chunks)
            began, used = time.perf_counter(), cpu_seconds()
            assert client.submit(len, chunks, workers=target).result() == CHUNKS
            seconds.append(time.perf_counter() - began)
            cpu.append(cpu_seconds() - used)
            client.cancel(chunks)
    return {SECONDS: median(seconds), CPU: median(cpu)}


def measure(repeats: int) -> None:
    names = ("mpicluster", "plain_dask")
    trials = {
        f"{name}, tls={tls}": partial(in_new_process, trial, name, tls)
        for name in names
        for tls in (True, False)
    }
    results = interleave(trials, repeats)
    show("1 GiB between two nodes", results)
    for name in names:
        slow, fast = (middle(results, f"{name}, tls={tls}", SECONDS) for tls in (True, False))
        print(f"With TLS, {name} takes {slow / fast:.2f} times as long")
