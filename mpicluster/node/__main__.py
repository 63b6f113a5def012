"""The commands that a job script and its launcher run. They are not for users."""

import os
import sys
from importlib import import_module
from pathlib import Path

from ..errors import ClusterError
from ..record import Launch
from .faults import declare_fault


def _run(role: str, launch: Launch) -> int:
    if role == "launch":
        from .keeper import Keeper

        return Keeper(launch).run()
    from .imports import hurried

    with hurried():
        module = import_module(f".{role}", __package__)
    return int(module.run(launch))


def main(role: str, *arguments: str) -> int:
    try:
        if role == "prepare":
            from ..creation import prepare_by_hand

            prepare_by_hand(arguments[0], Path(arguments[1]), arguments[2])
            return 0
        launch = Launch.open(Path(arguments[0]))
    except ClusterError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    try:
        return _run(role, launch)
    except Exception as error:
        declare_fault(launch, error)
        return 1


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # exit handlers would wait for MPI's other ranks, and for Dask's threads
