"""Checks what `scale` and `adapt` are asked for, and makes the order for the head."""

from .. import batch
from ..base.units import parse_duration
from ..errors import InvalidRequest, did_you_mean
from ..request import Request, options
from ..request.values import optional, whole
from ..store.formats import SizeOrder


def check_pool(request: Request, name: str) -> None:
    if name not in request.pools:
        hint = did_you_mean(name, request.pools) or "."
        known = ", ".join(request.pools)
        raise InvalidRequest(f"There is no pool {name!r}{hint} The pools are: {known}.")


def pool_meant(request: Request, name: str | None) -> str:
    """Return the pool of that name, or with no name the only one."""
    if name is not None:
        check_pool(request, name)
        return name
    if len(request.pools) > 1:
        raise InvalidRequest(f"Say which pool, one of {', '.join(request.pools)}.")
    return next(iter(request.pools))


def size_order(
    request: Request, pool: str, *, minimum: int, maximum: int | None, idle: object
) -> SizeOrder:
    if maximum is None:
        raise InvalidRequest("adapt needs a maximum, since nodes cost money.")
    try:
        minimum = whole(0)(minimum)
        maximum = whole(0)(maximum)
    except InvalidRequest as error:
        raise InvalidRequest(f"The number of nodes {error}") from None
    if minimum > maximum:
        raise InvalidRequest(f"The minimum, {minimum}, is above the maximum, {maximum}.")
    parsed = options.parse({"idle": idle}, {"idle": optional(parse_duration)}, system="")
    size = request.pools[pool].nworkers
    if request.system == batch.ALLOCATION and (minimum, maximum) != (size, size):
        from ..request.within_allocation import NO_NEW_JOB

        raise InvalidRequest(f"Another size {NO_NEW_JOB}.")
    return SizeOrder(minimum, maximum, idle=parsed["idle"])
