"""Runs trials in turn, each in a new process, and prints medians with their spread."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

Figures = dict[str, float]
Results = dict[str, list[Figures]]


def until(condition: Callable[[], object], pause: float = 0.02) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("waited for two minutes")
        time.sleep(pause)


def output(*command: str, stdin: str | None = None) -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def in_new_process(function: Callable[..., Figures], *arguments: object) -> Figures:
    code = (
        f"import json, {function.__module__} as module; "
        f"print(json.dumps(module.{function.__name__}(*{arguments!r})))"
    )
    time.sleep(random.random())  # or trials fall into step with Slurm's round of one second
    figures: Figures = json.loads(output(sys.executable, "-c", code).splitlines()[-1])
    until(lambda: not output("squeue", "--noheader", "--states=running,completing"), 0.2)
    return figures


def interleave(trials: Mapping[str, Callable[[], Figures]], repeats: int) -> Results:
    """Each round starts with the next trial. The first round only warms the caches."""
    names = list(trials)
    results: Results = {name: [] for name in names}
    for turn in range(repeats + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            results[name].append(trials[name]())
    return {name: figures[1:] for name, figures in results.items()}


def middle(results: Results, name: str, figure: str) -> float:
    return median(figures[figure] for figures in results[name])


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def show(title: str, results: Results) -> None:
    columns = list(dict.fromkeys(key for rounds in results.values() for key in rounds[0]))
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, rounds in results.items():
        cells = []
        for column in columns:
            values = [figures[column] for figures in rounds if column in figures]
            cell = _number(median(values)) if values else ""
            if len(set(values)) > 1:
                cell += f" ({_number(min(values))} to {_number(max(values))})"
            cells.append(cell)
        print(f"| {name} | {' | '.join(cells)} |")
    print(flush=True)


def judge(what: str, value: float, **limit: Any) -> None:
    ((side, target),) = limit.items()
    is_met = value <= target if side == "at_most" else value >= target
    verdict = "met" if is_met else "MISSED"
    print(f"{what}: {value:.3g}, {side.replace('_', ' ')} {target}: {verdict}", flush=True)
