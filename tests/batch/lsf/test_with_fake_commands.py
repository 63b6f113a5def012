"""Whole clusters against fake_lsf.py. That proves our side of the manuals' contract, no more."""

import re
from pathlib import Path

import pytest
from distributed import Client
from support import ended, fake_command, until
from systems import output

from mpicluster import ClusterFailed, InvalidRequest, MPICluster, batch
from mpicluster.jobs import submission

SYSTEM = batch.get("lsf")


def directives(lsf, **keywords):
    return re.findall("^#BSUB (.*)", lsf.start(submit=False, **keywords).job_script, re.M)


def test_a_cluster_is_submitted_computes_and_closes_after_its_dependents(lsf):
    cluster = lsf.start(name="era5", workdir='my "runs" 100%')
    job_id = cluster.job_id
    assert (job_id, cluster.status) == ("101", "Q")
    until(lambda: "waiting for scheduling" in repr(cluster))
    child = lsf.submit_plain("true", after=job_id)
    grandchild = lsf.submit_plain("true", after=child)
    stranger = lsf.submit_plain("true")

    lsf.dispatch(job_id)
    with Client(MPICluster.load("era5")) as client:
        assert client.submit(abs, -3).result() == 3
    cluster.close(dependents=True)
    assert lsf.killed() == [grandchild, child]
    assert (lsf.job(job_id)["stat"], lsf.job(stranger)["stat"]) == ("DONE", "PEND")
    assert cluster.status is None


def test_a_job_that_a_person_kills_says_so(lsf):
    cluster = lsf.start(job_extra="touch idle; sleep 600")
    lsf.dispatch(cluster.job_id)
    until(Path("idle").exists)
    output("bkill", cluster.job_id)
    assert ended(cluster).cause == "cancelled"


def test_a_failing_job_shows_its_log(lsf):
    cluster = lsf.start(job_extra="echo no such module; exit 3")
    lsf.dispatch(cluster.job_id)
    with pytest.raises(ClusterFailed, match=r"(?s)exit status 3.*no such module"):
        cluster.wait()


def test_a_queued_cluster_is_killed_on_close_and_one_behind_it_ends_as_an_orphan(lsf):
    first = lsf.start()
    first_id, second = first.job_id, lsf.start(after=first)
    assert lsf.job(second.job_id)["dependency"] == f"done({first_id})"
    first.close()
    assert lsf.killed() == [first_id]
    lsf.change(second.job_id, stat="EXIT", exit_reason="TERM_ORPHAN_SYSTEM: orphan job")
    assert "a dependency did not end well" in ended(second).error


def test_a_job_that_can_never_start_is_killed(lsf):
    cluster = lsf.start()
    job_id = cluster.job_id
    lsf.change(job_id, pend_reason="Dependency condition invalid or never satisfied;")
    with pytest.raises(ClusterFailed, match="can never start"):
        cluster.wait()
    assert lsf.killed() == [job_id]


def test_a_job_whose_reply_was_lost_is_adopted_even_with_a_description_of_the_users(
    lsf, monkeypatch, folder
):
    monkeypatch.setattr(submission, "ADOPTION_PAUSES", (0,) * 5)
    real = (folder / "fake-bin/bsub").rename(folder / "bsub")
    fake_command(monkeypatch, "bsub", f"{real} >/dev/null; echo 'LSF is down. Please wait'; exit 1")
    assert lsf.start(lsf_extra='-Jd "my run"').job_id == "101"
    assert len(list(lsf.state.glob("*.json"))) == 1


def test_a_job_that_has_taken_over_our_id_is_left_alone(lsf, monkeypatch):
    monkeypatch.setattr(SYSTEM, "settle_time", 0)
    cluster = lsf.start()
    lsf.change(cluster.job_id, job_description="", sub_cwd="$HOME")
    assert ended(cluster).status == "F"
    cluster.close()
    assert lsf.killed() == []


@pytest.mark.parametrize(("only_newest", "doomed"), [("1", []), ("0", ["103"])])
def test_a_dependency_by_name_follows_the_sites_rule(lsf, monkeypatch, only_newest, doomed):
    monkeypatch.setenv("JOB_DEP_LAST_SUB", only_newest)
    for options in (["-J", "sim[1-3]"], ["-J", "sim"], ["-w", 'ended("sim")'], ["-J", "sim"]):
        output("bsub", *options, stdin="true")
    assert SYSTEM.dependents(["101"]).doomed == doomed
    assert SYSTEM.dependents(["102"]).doomed == ["103"]
    assert SYSTEM.dependents(["104"]).doomed == []


def test_the_keywords_become_directives(lsf):
    keywords = {"nworkers": 2, "cpus_per_task": 4, "memory": "24GB", "gpus": 2, "walltime": "90m1s"}
    *lines, token = directives(lsf, account="a b", queue="normal", name="x[1-4]", **keywords)
    assert token.startswith("-Jd job0-")
    assert lines == [
        "-J x_1-4_",
        '-P "a b"',
        "-q normal",
        "-n 8",
        '-R "span[ptile=4]"',
        '-R "rusage[mem=22889MB/host]"',
        "-M 22889MB",
        "-hl",
        '-gpu "num=2/host"',
        "-W 1:31",
        "-o mpicluster-%J.out",
        "-rn",
    ]
    whole = directives(lsf, nworkers=3, cpus_per_task=None, memory=None)
    assert whole[1:5] == ["-n 96", '-R "span[ptile=32]"', "-x", "-W 0:10"]


def test_the_memory_limit_covers_all_nodes_where_lsf_adds_them_up(lsf):
    (lsf.state / "lsf.conf").write_text("LSB_JOB_MEMLIMIT=y\n")
    assert "-M 3072MB" in directives(lsf, nworkers=3)
    (lsf.state / "lsf.conf").write_text('LSB_JOB_MEMLIMIT=y\nLSB_RESOURCE_ENFORCE="cpu memory"\n')
    assert "-M 1024MB" in directives(lsf, nworkers=3)


def test_a_type_of_gpu_is_its_model(lsf):
    assert '-gpu "num=2/host:gmodel=A100"' in directives(lsf, gpus="A100:2")


def test_the_users_directives_replace_ours_or_add_to_them(lsf):
    extra = ['#BSUB -R "select[avx512]"', "-R 'rusage[mem=500/task]'", "-W 2:00"]
    lines = directives(lsf, cpus_per_task=4, lsf_extra=extra, skip_directives=["-hl", "rn"])
    assert [line for line in lines if line[:3] in ("-R ", "-M ", "-W ", "-hl", "-rn")] == [
        '-R "span[ptile=4]"',
        "-M 2000MB",
        '-R "select[avx512]"',
        "-R 'rusage[mem=500/task]'",
        "-W 2:00",
    ]


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"queue": "nromal"}, "did you mean normal"),
        ({"walltime": "13h"}, "above the limit of its queue, 12:00:00"),
        ({"queue": "short", "walltime": ["10m", "1h"]}, "above the limit of its queue, 00:30:00"),
        ({"queue": "shared", "cpus_per_task": None}, "(?s)exclusive jobs.*give cpus_per_task"),
        ({"after": "77"}, "No matching job found"),
        ({"after": "0"}, "not an LSF job id"),
        ({"after": "77", "lsf_extra": "-w 'ended(5)'"}, "a job has one -w"),
        ({"lsf_extra": "-n4"}, "with nworkers"),
        ({"lsf_extra": "-K"}, "would not return"),
        ({"account": 'a"b'}, "account: LSF cannot take"),
    ],
)
def test_what_cannot_be_expressed_or_run_is_refused(lsf, keywords, words):
    with pytest.raises(InvalidRequest, match=words):
        lsf.start(**keywords)
    assert MPICluster.list(all=True) == []
    assert list(lsf.state.glob("*.json")) == []


def test_killing_a_job_that_has_gone_is_no_error_and_job_0_is_never_killed(lsf):
    job_id = lsf.submit_plain("true")
    for id in (job_id, job_id, "999"):
        SYSTEM.cancel(id)
    with pytest.raises(InvalidRequest):
        SYSTEM.cancel("0")
    assert lsf.killed() == [job_id]
