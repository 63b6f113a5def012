"""What a page may send late. tests/dashboard has the controls in a browser."""

import threading
from unittest.mock import Mock

import ipywidgets
import pytest
from support import until

from mpicluster import ClusterError
from mpicluster.show.controls import Controls


class Card:
    def __init__(self, info):
        self.cluster = Mock()
        self.controls = Controls(lambda: self.cluster, info)

    def _widgets(self, kind):
        unvisited = [self.controls.box]
        while unvisited:
            widget = unvisited.pop()
            unvisited += getattr(widget, "children", ())
            if isinstance(widget, kind):
                yield widget

    def click(self, label):
        (button,) = [b for b in self._widgets(ipywidgets.Button) if b.description == label]
        button.click()

    @property
    def message(self):
        return next(self._widgets(ipywidgets.HTML)).value


@pytest.fixture
def card(infos):
    return Card(infos["running"])


def test_a_confirmation_that_arrives_after_a_cell_does_not_count(card):
    card.click("Close")
    card.controls.set_cell_runs(True)
    card.controls.set_cell_runs(False)
    card.click("Really close")
    assert card.message != "Closing…"
    card.cluster.close.assert_not_called()


def test_a_slow_order_says_so_and_is_given_once(card):
    answered = threading.Event()
    card.cluster.scale.side_effect = lambda *_, **__: answered.wait()
    card.click("Scale")
    card.click("Scale")
    message = card.message
    answered.set()
    assert message == "Scaling…"
    until(lambda: card.message != message)
    card.cluster.scale.assert_called_once_with("4", pool="default")


def test_a_refusal_stays_text(card):
    card.cluster.adapt.side_effect = ClusterError("<b>no</b>")
    card.click("Adapt")
    until(lambda: card.message == "&lt;b&gt;no&lt;/b&gt;")
