"""Why a head has ended, for a client that has lost its connection."""

from contextlib import suppress
from pathlib import Path

from ..errors import Unanswered
from ..net import control
from ..store.record import Launch
from . import causes, looking


def of_head(folder: Path) -> tuple[str | None, bool]:
    """The cause, if that is known by now; and whether the head still answers."""
    launch = Launch.open(folder)
    if launch.was_preempted():
        verdict = causes.judge(launch, None, ask=False)
    elif (verdict := launch.outcome()) is None:  # type: ignore[assignment]
        with suppress(Unanswered):
            control.reachable(launch.record, launch.record.head().endpoints, timeout=2)
            return None, True
        (view,) = looking.observe([launch], doubted=[(launch.token, "lost its client")])
        verdict = view.verdict  # type: ignore[assignment]
    if verdict is None:
        return None, False
    if verdict.cause.is_failure:
        return causes.explain(launch, verdict), False
    return f"The cluster has ended: {launch} {verdict.summary}.", False
