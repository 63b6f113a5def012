"""The card that follows its cluster.

It is shown twice. The widget holds the controls, and is found again after a reload of the page. The
picture is plain HTML, which a saved notebook keeps, and which the widget hides while it is there.
"""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ipywidgets
from IPython.display import display

from ..base import notebook
from ..errors import ClusterError
from ..jobs.snapshot import Info, State
from . import cards
from .controls import Controls
from .display import is_live

PERIOD = 1.0
#: Each change marks the notebook as unsaved, so a change of the clocks alone waits so long.
CLOCK_PERIOD = 30.0
_by_cluster: dict[str, "_LiveCard"] = {}


def _without_clocks(info: Info) -> Info:
    tasks = replace(info.tasks, longest=None)
    return replace(
        info, time_used=None, time_left=None, ends_in=None, usage=None, advice=(), tasks=tasks
    )


class _LiveCard:
    """One for each cluster, however many cells show it."""

    def __init__(self, cluster: Callable[[], Any], info: Info) -> None:
        self._cluster = cluster
        self._picture_id = f"mc-picture-{os.urandom(8).hex()}"
        self._controls = Controls(cluster, info)
        self._face = ipywidgets.HTML()
        self._details = ipywidgets.HTML()
        # Unlike a <details> element, it stays open when its content is replaced.
        self._fold = ipywidgets.Accordion([self._details])
        self._fold.selected_index = None
        style = ipywidgets.HTML(cards.live_style(self._picture_id), layout={"display": "none"})
        self._widget = ipywidgets.VBox([style, self._face, self._fold, self._controls.box])
        for name in ("mpicluster", "mc-card", "mc-live", "tex2jax_ignore", "mathjax_ignore"):
            self._widget.add_class(name)

        shell = notebook.shell()
        self._controls.set_cell_runs(shell.displayhook.exec_result is not None)
        self._cell_hooks = {
            "pre_run_cell": lambda _: self._controls.set_cell_runs(True),
            "post_run_cell": lambda _: self._controls.set_cell_runs(False),
        }
        for event, hook in self._cell_hooks.items():
            shell.events.register(event, hook)
        atexit.register(self._widget.add_class, "mc-stopped")  # a page is not told of a shutdown
        threading.Thread(target=self._follow, args=[info], name="mpicluster", daemon=True).start()

    def show(self, info: Info) -> None:
        self._draw(info, update=False)
        display(self._widget._repr_mimebundle_() | {"text/plain": ""}, raw=True)

    def _draw(self, info: Info, *, update: bool) -> None:
        cluster = self._cluster()
        link = cards.dashboard_link(cluster._record, info)
        self._face.value = cards.face(info, link)
        self._details.value = cards.details(info)
        self._fold.set_title(0, cards.details_title(info))
        for state in State:
            if state is info.state:
                self._widget.add_class(f"mc-{state}")
            else:
                self._widget.remove_class(f"mc-{state}")
        self._controls.follow(info)

        html = f'<div class="{self._picture_id}">{cards.render(info, link)}</div>'
        picture = {"text/html": html, "text/plain": repr(cluster)}
        display(picture, raw=True, display_id=self._picture_id, update=update)

    def _follow(self, info: Info) -> None:
        try:
            drawn_at = time.monotonic()
            while is_live(info) and info.workdir.exists():
                time.sleep(PERIOD)
                with suppress(ClusterError, OSError):  # the driver tells of these; they may pass
                    before, info = info, self._cluster().info()
                    has_changed = _without_clocks(info) != _without_clocks(before)
                    if has_changed or time.monotonic() - drawn_at > CLOCK_PERIOD:
                        self._draw(info, update=True)
                        drawn_at = time.monotonic()
        finally:
            self._stop_following(info)

    def _stop_following(self, info: Info) -> None:
        _by_cluster.pop(info.id, None)
        for event, hook in self._cell_hooks.items():
            notebook.shell().events.unregister(event, hook)
        self._widget.add_class("mc-stopped")


def show(cluster: Any, spare: Any) -> None:
    """Show the card under the running cell.

    Args:
        cluster: The user's handle. It is held weakly, as a card must not keep its cluster alive.
        spare: A handle that keeps nothing alive, for when the user has dropped theirs.

    Raises:
        NotImplementedError: There is nothing to follow, so IPython is to show the plain card.
    """
    try:
        info = cluster._snapshot(ask=False)
    except (ClusterError, OSError):  # the plain card tells of it
        raise NotImplementedError from None
    if not is_live(info):
        raise NotImplementedError
    card = _by_cluster.get(info.id)
    if card is None:
        own = weakref.ref(cluster)
        card = _by_cluster[info.id] = _LiveCard(lambda: own() or spare, info)
    card.show(info)
