"""Gives each of a node's workers its own GPUs, in the variable that their vendor reads."""

import os
from collections.abc import Mapping

from ..batch.runner import GPU_VARIABLES

_CUDA, _ROCR, _LEVEL_ZERO = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"
#: By kernel driver. Intel's come last, as they also drive a CPU's built-in graphics.
_VARIABLE_OF = {"nvidia": _CUDA, "amdgpu": _ROCR, "i915": _LEVEL_ZERO, "xe": _LEVEL_ZERO}


def _vendors_variable() -> str | None:
    loaded = (name for name in _VARIABLE_OF if os.path.isdir(f"/sys/module/{name}"))
    return _VARIABLE_OF.get(next(loaded, ""))


def divide(gpus: int | None, workers: int, env: Mapping[str, str]) -> list[dict[str, str]]:
    """The variables of each worker. Slurm sets those of all vendors at once."""
    if not gpus:
        return [{} for _ in range(workers)]
    given = {name: env[name].split(",") for name in GPU_VARIABLES if env.get(name)}
    vendors = _vendors_variable()
    given = given or {vendors or _CUDA: list(map(str, range(gpus)))}
    chosen = vendors if vendors and vendors in given else next(iter(given))

    def share(index: int) -> dict[str, str]:
        def own(ids: list[str]) -> list[str]:
            return ids[index::workers] or [ids[index % len(ids)]]

        shares = {name: own(ids) for name, ids in given.items() if name != _ROCR or chosen == _ROCR}
        if chosen == _ROCR:  # ROCm applies its own variable first, and the others to what is left
            places = list(map(str, range(len(shares[_ROCR]))))
            shares |= dict.fromkeys(shares.keys() - {_ROCR, _LEVEL_ZERO}, places)
        return {name: ",".join(ids) for name, ids in shares.items()}

    return [share(index) for index in range(workers)]
