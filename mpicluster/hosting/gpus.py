"""Gives a worker or a rank its own GPUs, in the variable that their vendor reads."""

import os
from collections.abc import Mapping, Sequence

from ..batch.runner import GPU_VARIABLES

_CUDA, _ROCR, _LEVEL_ZERO = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"
#: By kernel driver. Intel's come last, as they also drive a CPU's built-in graphics.
_VARIABLE_OF = {"nvidia": _CUDA, "amdgpu": _ROCR, "i915": _LEVEL_ZERO, "xe": _LEVEL_ZERO}


def _vendors_variable() -> str | None:
    loaded = (name for name in _VARIABLE_OF if os.path.isdir(f"/sys/module/{name}"))
    return _VARIABLE_OF.get(next(loaded, ""))


def _given(gpus: int, env: Mapping[str, str]) -> dict[str, list[str]]:
    given = {name: env[name].split(",") for name in GPU_VARIABLES if env.get(name)}
    return given or {_vendors_variable() or _CUDA: list(map(str, range(gpus)))}


def variables(gpus: int, env: Mapping[str, str], places: Sequence[int]) -> dict[str, str]:
    """For the GPUs at these places among the node's. Slurm sets those of all vendors at once."""
    given, vendors = _given(gpus, env), _vendors_variable()
    chosen = vendors if vendors and vendors in given else next(iter(given))
    shares = {
        name: [ids[place % len(ids)] for place in places]
        for name, ids in given.items()
        if name != _ROCR or chosen == _ROCR
    }
    if chosen == _ROCR:  # ROCm applies its own variable first, and the others to what is left
        left = list(map(str, range(len(places))))
        shares |= dict.fromkeys(shares.keys() - {_ROCR, _LEVEL_ZERO}, left)
    return {name: ",".join(ids) for name, ids in shares.items()}
