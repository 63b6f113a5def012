"""Cards that are made from a cluster's own files."""

import json
import time

import pytest

from mpicluster import MPICluster
from mpicluster.base.states import JobState
from mpicluster.store.formats import StopOrder


@pytest.fixture
def running(in_memory):
    cluster = in_memory.cluster(head="job")
    in_memory.start("1")
    ends = [time.time() + 2000, "no driver and no work for 15:00 (grace)"]
    report = {"beat": 1, "time": in_memory.clock.time(), "ready": True, "ends": ends}
    report["ends_for_grace"] = True
    (cluster._record.folder / "head.json").write_text(json.dumps(report))
    return cluster


def test_a_driver_is_not_told_that_its_cluster_has_none(running, monkeypatch):
    assert "no driver" in MPICluster.list()[0]._repr_html_()
    monkeypatch.setattr("mpicluster.driver.watcher.Watcher", lambda *_: "a watcher")
    card = MPICluster.load()._repr_html_()
    assert "no driver" not in card and "at its walltime" in card
    assert "Head&#39;s time" in card


def test_an_ending_cluster_says_who_stopped_it(running):
    running._record.store_order("stop", StopOrder("Ada"))
    assert running.info().state == "ending"
    assert "Was stopped by Ada" in running._repr_html_()


def test_an_ending_cluster_says_what_befell_it_while_the_site_clears_up(running, in_memory):
    in_memory.end("1", "cancelled", status=143, signal="TERM")
    in_memory.show("1", JobState.ENDING)
    in_memory.clock.sleep(60)
    assert running.info().state == "ending"
    assert "Was cancelled after" in running._repr_html_()
