import json

import pytest

from mpicluster import ClusterError, MPICluster
from mpicluster.base import files, records
from mpicluster.base.states import Cause, Verdict
from mpicluster.request import Request
from mpicluster.store.formats import HeadReport, SpecSource, StopOrder


def test_a_missing_file_is_nothing(folder):
    assert records.read(folder / "head.json", HeadReport) is None


@pytest.mark.parametrize("content", ['{"a": ', "[]", b"\xff", '{"workers": "many"}'])
def test_a_damaged_file_is_named(folder, content):
    files.replace(folder / "head.json", content)
    with pytest.raises(ClusterError, match=f"{folder}/head.json is damaged"):
        records.read(folder / "head.json", HeadReport)


def test_fields_of_a_later_release_are_ignored():
    verdict = records.check({"cause": "crash", "summary": "crashed", "new": 1}, Verdict, "")
    assert verdict == Verdict(Cause.CRASH, "crashed")
    request = MPICluster.local(submit=False)._record.request
    stored = json.loads(records.to_json(request.to_fields())) | {"new": 1}
    stored["pools"]["default"]["new"] = stored["pools"]["default"]["ladder"][0]["new"] = 1
    assert Request.from_fields(stored, "") == request


def test_a_path_that_is_not_utf_8_is_kept(folder):
    source = SpecSource("caf\udce9.yaml", "/caf\udce9.yaml")
    files.replace(folder / "source", records.to_json(source))
    assert records.read(folder / "source", SpecSource) == source


def test_a_stop_from_outside_names_no_worker_as_the_release_would_wait_for_its_task():
    assert "worker" not in records.plain(StopOrder("me"))
