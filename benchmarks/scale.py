"""One step of the supervisor at sizes that the test site lacks, and the writes of a start."""

import asyncio
import time
from statistics import median

from .trials import Figures, in_new_process, judge, show

#: Nodes, the jobs that they are in, and tasks.
SIZES = [(10, 1, 10**4), (100, 1, 10**5), (1000, 1, 10**5), (1000, 1, 10**6), (1000, 1000, 10**6)]
STEP = "ms per step"


def trial(nodes: int, groups: int, tasks: int) -> Figures:
    from .simulation import busy_head

    async def run() -> Figures:
        async with busy_head(nodes, tasks, groups=groups) as head:
            steps = []
            for _ in range(20):
                began = time.monotonic()
                head.supervisor.step(began)
                steps.append(1000 * (time.monotonic() - began))
            return {STEP: median(steps), "longest": max(steps)}

    return asyncio.run(run())


def measure(repeats: int) -> None:
    from .writes import at_start

    steps = {size: in_new_process(trial, *size) for size in SIZES}
    label = "{:,} nodes x 8 in {:,} jobs, {:,} tasks".format
    show("Supervisor", {label(*size): [figures] for size, figures in steps.items()})
    judge(
        "Ten times the nodes and tasks", steps[SIZES[3]][STEP] / steps[SIZES[1]][STEP], at_most=15
    )

    rows = {}
    for nodes in (1, 4, 16):
        writes, lines = at_start(nodes, 2)
        first = writes.pop(0)
        rows[f"{nodes} x 2"] = [{"first node": first, "others": writes.total(), "log lines": lines}]
    show("Writes at the start", rows)
