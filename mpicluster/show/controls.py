"""The widgets that scale, adapt and close a cluster."""

import threading
from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets

from ..errors import ClusterError
from ..jobs.snapshot import Info

CELL_RUNS = "The controls wait until the running cell has ended."
QUESTION = "Closing ends the tasks and drops their results."


def _field(label: str) -> Any:
    """Return a field for text: one for numbers turns a slip into 0, which gives up all nodes."""
    return ipywidgets.Text(
        description=label,
        continuous_update=False,
        style={"description_width": "auto"},
        layout={"width": f"{5 + len(label) / 2}em"},
    )


def _button(label: str, action: Callable[[], None], style: str = "") -> Any:
    button = ipywidgets.Button(description=label, button_style=style, layout={"width": "auto"})

    def on_click(_: object) -> None:
        if not button.disabled:  # the page may not have known yet
            action()

    button.on_click(on_click)
    return button


def _group(*widgets: Any) -> Any:
    return ipywidgets.HBox(widgets, layout={"margin": "0 1em 0 0"})


class Controls:
    """They take one order at a time, and none while a cell runs.

    A busy kernel would keep the clicks for later, and might see a click before the number that was
    typed for it.
    """

    def __init__(self, cluster: Callable[[], Any], info: Info) -> None:
        self._cluster = cluster
        self._lock = threading.RLock()
        self._pools = {pool.name: pool for pool in info.pools}
        #: What the fields were last filled from: a pool with its limits, and a number of nodes.
        self._shown_order: tuple[str, int, int] | None = None
        self._shown_nodes: int | None = None
        self._cell_runs = False
        self._is_asking = False
        self._order_under_way = ""
        self._refusal = ""

        self._pool = ipywidgets.Dropdown(options=list(self._pools), layout={"width": "9em"})
        self._pool.observe(lambda _: self._fill_fields(), "value")
        self._nodes = _field("Nodes")
        self._minimum = _field("From")
        self._maximum = _field("to")
        groups = [
            _group(self._nodes, _button("Scale", self._scale)),
            _group(self._minimum, self._maximum, _button("Adapt", self._adapt)),
            _group(_button("Close", lambda: self._set_asking(True))),
        ]
        if len(self._pools) > 1:
            groups.insert(0, _group(self._pool))
        self._inputs = [widget for group in groups for widget in group.children]

        # Buttons of their own, in another row, so that no second click on Close can reach them.
        self._answers = _group(
            _button("Really close", self._close, style="danger"),
            _button("Keep it", lambda: self._set_asking(False)),
        )
        self._message = ipywidgets.HTML()
        wrapping = {"flex_flow": "row wrap"}
        self.box = ipywidgets.VBox(
            [
                ipywidgets.Box(groups, layout=wrapping),
                ipywidgets.Box([self._message, self._answers], layout=wrapping),
            ]
        )
        self.box.add_class("mc-controls")
        self._fill_fields()

    def follow(self, info: Info) -> None:
        self._pools = {pool.name: pool for pool in info.pools}
        self._fill_fields()

    def set_cell_runs(self, cell_runs: bool) -> None:
        """Note that a cell has begun or ended. Either withdraws the question about closing."""
        self._cell_runs = cell_runs
        self._set_asking(False)

    def _fill_fields(self) -> None:
        """Show the chosen pool's size if it has changed, and else leave what the user has typed."""
        with self._lock:
            pool = self._pools[self._pool.value]
            adapts = pool.minimum < pool.maximum
            order = (pool.name, pool.minimum, pool.maximum)
            nodes = pool.nodes_wanted if adapts else pool.maximum
            if (order, nodes) != (self._shown_order, self._shown_nodes):
                self._nodes.value = str(nodes)
            if order != self._shown_order:
                self._minimum.value = str(pool.minimum if adapts else 0)
                self._maximum.value = str(max(1, pool.maximum))
                self._refusal = ""
                self._draw()
            self._shown_order, self._shown_nodes = order, nodes

    def _words(self) -> str:
        if self._order_under_way:
            return self._order_under_way
        if self._cell_runs:
            return CELL_RUNS
        return QUESTION if self._is_asking else self._refusal

    def _draw(self) -> None:
        with self._lock:
            for widget in self._inputs:
                widget.disabled = self._cell_runs or bool(self._order_under_way)
            for button in self._answers.children:
                button.disabled = not self._is_asking
            self._answers.layout.display = None if self._is_asking else "none"
            # Never empty, or the cells below would jump whenever one runs.
            self._message.value = escape(self._words()) or "&nbsp;"

    def _set_asking(self, is_asking: bool) -> None:
        self._is_asking = is_asking
        self._draw()

    def _order(self, words: str, give: Callable[[], object]) -> None:
        """Give the order in a thread, so that a slow batch system does not hold up the kernel."""

        def run() -> None:
            try:
                give()
            except (ClusterError, OSError) as error:
                self._refusal = str(error)
            finally:
                self._order_under_way = ""
                self._draw()

        self._order_under_way = words
        self._refusal = ""
        self._set_asking(False)
        threading.Thread(target=run, name="mpicluster").start()

    def _scale(self) -> None:
        nodes, pool = self._nodes.value, self._pool.value
        self._order("Scaling…", lambda: self._cluster().scale(nodes, pool=pool))

    def _adapt(self) -> None:
        minimum, maximum, pool = self._minimum.value, self._maximum.value, self._pool.value
        self._order("Adapting…", lambda: self._cluster().adapt(minimum, maximum, pool=pool))

    def _close(self) -> None:
        self._order("Closing…", lambda: self._cluster().close())
