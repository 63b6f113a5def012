"""What a release stored opens whole. format-1.json holds real clusters' files, less their keys."""

import json
from pathlib import Path

import pytest
from support import cli

from mpicluster import MPICluster, request
from mpicluster.request import options, spec


@pytest.fixture(autouse=True)
def stored(folder):
    for name, text in json.loads(Path(__file__).with_name("format-1.json").read_text()).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace("@ROOT@", str(folder)))


def test_a_cluster_of_format_1_opens_with_its_history():
    info = MPICluster.load("r1/my.yaml").info()
    assert (info.name, info.tags, info.system) == ("ens-r1", ("paper",), "slurm")
    assert (info.status, info.cause, info.failed_tasks) == ("F", "tasks failed", ("bad",))
    assert [pool.name for pool in info.pools] == ["simulate", "post"]
    assert [(a.pool, a.resources.memory, a.cause) for a in info.attempts] == [
        ("simulate", 400 * 2**20, "out of memory"),
        ("simulate", 2 * 2**30, "stopped"),
    ]
    assert "retrying as job" in info.notices[0]
    assert info.usage.peak_memory > 400 * 2**20


def test_the_list_of_format_1_opens_and_is_cleaned_whole():
    assert [cluster.name for cluster in MPICluster.list(all=True)] == ["ens-r1", "laptop"]
    assert "was stopped by close()" in cli("status", "laptop").stdout
    cli("clean")
    assert [path for path in Path("home").rglob("*") if path.is_file()] == []


def test_its_specs_still_ask_for_the_same():
    record = MPICluster.load("ens-r1")._record
    for path in (Path("r1/my.yaml"), record.folder / "spec.resolved.yaml"):
        keywords = spec.read(path).keywords | {"python": "/usr/bin/python3", "processes": 1}
        wanted = request.build("slurm", options.parse(keywords, options.CLUSTER_OPTIONS, "slurm"))
        stored_head = wanted.head_job._replace(processes=1)  # of no use to a head
        assert wanted._replace(head_job=stored_head) == record.request


def test_a_cluster_with_no_log_of_tasks_has_a_report():
    assert "No record of its tasks was stored" in cli("tasks", "ens-r1").stderr
    text = cli("report", "ens-r1").stdout
    assert "out of memory" in text and "1 failed: bad" in text
    cli("report", "ens-r1", "--html", "report.html")
    assert "Timeline" in Path("report.html").read_text()
