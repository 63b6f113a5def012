"""The card that follows its cluster, with controls below it. The card stays plain HTML, which is
replaced as things change, so that a saved notebook has it without a kernel."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from html import escape
from typing import Any

import ipywidgets
from IPython.display import display

from ..errors import ClusterError
from ..jobs.snapshot import Info

PERIOD = 1.0
#: Each change marks the notebook as unsaved, and folds the card's details, so clocks wait so long.
CLOCK_PERIOD = 30.0
_by_cluster: dict[str, "_LiveCard"] = {}


def _gist(info: Info) -> Info:
    tasks = replace(info.tasks, longest=None)
    return replace(
        info, time_used=None, time_left=None, ends_in=None, usage=None, advice=(), tasks=tasks
    )


class _Controls:
    def __init__(self, cluster: Callable[[], Any], info: Info) -> None:
        self._cluster, pool = cluster, info.pools[0]
        self._pool = ipywidgets.Dropdown(options=[pool.name for pool in info.pools])
        self._pool.layout.width = "9em"
        self._nodes = self._number("Nodes", pool.nodes_wanted)
        self._minimum = self._number("From", pool.minimum if pool.minimum < pool.maximum else 0)
        self._maximum = self._number("to", max(1, pool.maximum))
        self._close = self._button("Close", self._confirm)
        self._answer = ipywidgets.HTML()
        parts = [
            [self._pool] * (len(info.pools) > 1),
            [self._nodes, self._button("Scale", self._scale)],
            [self._minimum, self._maximum, self._button("Adapt", self._adapt)],
            [self._close],
            [self._answer],
        ]
        boxes = [ipywidgets.HBox(part, layout={"margin": "0 1em 0 0"}) for part in parts if part]
        self.box = ipywidgets.Box(boxes, layout={"flex_flow": "row wrap"})

    def _number(self, label: str, value: int) -> Any:
        style, layout = {"description_width": "auto"}, {"width": f"{5 + len(label) / 2}em"}
        return ipywidgets.BoundedIntText(
            value, max=10**6, description=label, style=style, layout=layout
        )

    def _button(self, label: str, action: Callable[[], None]) -> Any:
        def act() -> None:
            try:
                action()
            except ClusterError as error:
                self._answer.value = escape(str(error))

        button = ipywidgets.Button(description=label, layout={"width": "auto"})
        # In a thread, so that a slow batch system does not hold up the kernel.
        button.on_click(lambda _: threading.Thread(target=act, name="mpicluster").start())
        return button

    def _reset(self) -> None:
        self._close.description, self._close.button_style, self._answer.value = "Close", "", ""

    def _scale(self) -> None:
        self._reset()
        self._cluster().scale(self._nodes.value, pool=self._pool.value)

    def _adapt(self) -> None:
        self._reset()
        self._cluster().adapt(self._minimum.value, self._maximum.value, pool=self._pool.value)

    def _confirm(self) -> None:
        """A stray click must not cost the results, and a day in the queue."""
        if not self._close.button_style:
            self._close.description, self._close.button_style = "Really close", "danger"
            return
        self._reset()
        self._cluster().close()


class _LiveCard:
    """One for each cluster, however many cells show it."""

    def __init__(self, cluster: Callable[[], Any], info: Info) -> None:
        self._cluster, self._id = cluster, os.urandom(8).hex()
        self._controls = _Controls(cluster, info)
        threading.Thread(target=self._follow, args=[info], name="mpicluster", daemon=True).start()

    def _draw(self, *, update: bool) -> None:
        cluster = self._cluster()
        card = {"text/html": cluster._repr_html_(), "text/plain": repr(cluster)}
        display(card, raw=True, display_id=self._id, update=update)

    def show(self) -> None:
        self._draw(update=False)
        view = self._controls.box._repr_mimebundle_() | {"text/plain": ""}
        display(view, raw=True, display_id=f"{self._id}-controls")

    def _follow(self, info: Info) -> None:
        drawn_at = time.monotonic()
        while info.status in ("Q", "R") and info.workdir.exists():
            time.sleep(PERIOD)
            with suppress(ClusterError, OSError):  # the driver tells of these, and they may pass
                before, info = info, self._cluster().info()
                if _gist(info) != _gist(before) or time.monotonic() - drawn_at > CLOCK_PERIOD:
                    self._draw(update=True)
                    drawn_at = time.monotonic()
        _by_cluster.pop(info.id, None)
        display({"text/plain": ""}, raw=True, display_id=f"{self._id}-controls", update=True)
        self._controls.box.close()


def show(cluster: Callable[[], Any], info: Info) -> None:
    """`cluster` gives a handle, which is not kept: a card must not keep its cluster alive."""
    card = _by_cluster[info.id] = _by_cluster.get(info.id) or _LiveCard(cluster, info)
    card.show()
