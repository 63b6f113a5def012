"""Costs at size, counted and not timed."""

import asyncio
import sys
import time

import pytest

from benchmarks.simulation import busy_head
from benchmarks.writes import at_start


def lines_run_in_a_step(nodes, tasks, groups):
    async def count():
        async with busy_head(nodes, tasks, groups=groups) as head:
            lines = 0

            def trace(*_):
                nonlocal lines
                lines += 1
                return trace

            sys.settrace(trace)
            try:
                head.supervisor.step(time.monotonic())
            finally:
                sys.settrace(None)
            return lines

    return asyncio.run(count())


@pytest.mark.parametrize("nodes_per_job", [1, 10])
def test_a_step_is_linear_in_the_nodes_and_ignores_the_tasks(nodes_per_job):
    small = lines_run_in_a_step(10, 2_000, 10 // nodes_per_job)
    # A few lines depend on the clock and the collector. Looking at the tasks would add thousands.
    assert lines_run_in_a_step(10, 20_000, 10 // nodes_per_job) == pytest.approx(small, abs=200)
    assert small < lines_run_in_a_step(100, 2_000, 100 // nodes_per_job) < 10 * small


def test_only_the_first_node_writes_to_the_shared_file_system_at_the_start(local):
    writes, log_lines = at_start(nodes=3, processes=2)
    assert list(writes) == [0]
    assert log_lines == 1
