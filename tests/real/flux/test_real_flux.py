"""What the contract suite leaves out, on a real Flux with two nodes or more."""

import glob
import json
import os
import sys
from pathlib import Path

import pytest
from distributed import Client
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ended, fake_command, until

from mpicluster import ClusterFailed, MPICluster, SubmissionRefused
from mpicluster.batch.systems.flux import f58, quote

pytestmark = pytest.mark.parametrize("system", ["flux"], indirect=True)


def listing(system, job_id):
    return json.loads(system.flux("jobs", "--json", job_id))


@pytest.mark.parametrize("library", ["MPICH", "Open MPI"])
def test_every_node_gets_the_environment(system, monkeypatch, need, folder, library):
    env = {"GIVEN": "{{id}} 'c'\n# flux: -x"}
    if library == "Open MPI":
        need("openmpi", found := glob.glob("/usr/lib/*/libmpi.so.40"))
        env["MPI4PY_LIBMPI"] = found[0]
    monkeypatch.setenv("INHERITED", "x y")
    cluster = system.start(nworkers=2, env=env, job_extra="export LOADED=1")
    client = Client(cluster)
    cluster.wait()
    seen = client.run(lambda: (os.uname().nodename, os.getcwd(), dict(os.environ))).values()
    assert len({host for host, _, _ in seen}) == 2
    assert {(cwd, v["GIVEN"], v["INHERITED"], v["LOADED"]) for _, cwd, v in seen} == {
        (str(folder), env["GIVEN"], "x y", "1")
    }
    job_id = cluster.job_id
    cluster.close()
    assert listing(system, job_id)["status"] == "COMPLETED"
    assert "Traceback" not in cluster.logs()


def test_the_request_arrives_as_it_was_meant(system):
    name, extra = "a '''b\\ #é", ["--urgency=hold", "-t 2"]
    cluster = system.start(nworkers=2, cpus_per_task=2, name=name, flux_extra=extra)
    job = listing(system, cluster.job_id)
    assert [job[key] for key in ("name", "nnodes", "ncores", "duration")] == [name, 2, 4, 120]
    until(lambda: "Held" in cluster.info().reason)
    job_id = cluster.job_id
    cluster.close()
    assert not system.has_job(job_id)


def test_flux_reads_values_and_ids_as_we_write_them(system):
    program = (
        "import json, sys; from flux.job import JobID; from flux.job.directives import *\n"
        "lines, ids = json.load(sys.stdin)\n"
        "arguments = [directive.args for directive in DirectiveParser(lines).directives]\n"
        "print(json.dumps([arguments, [int(JobID(id)) for id in ids]]))"
    )
    pieces = st.sampled_from(["'", '"', "'''", '"""', *"\\ #;&(|<é$a\t\xa0"])
    texts = st.lists(pieces, min_size=1).map("".join)

    @settings(max_examples=5)
    @given(st.lists(texts, min_size=100), st.lists(st.integers(0, 2**64 - 1), min_size=20))
    def check(values, numbers):
        sent = [[f"# flux: --x={quote(value)}\n" for value in values], list(map(f58, numbers))]
        read = json.loads(system.flux("python", "-c", program, stdin=json.dumps(sent)))
        assert read == [[[f"--x={value}"] for value in values], numbers]

    check()


@pytest.mark.alone
def test_whole_nodes_are_taken_whole(system):
    cluster = MPICluster.flux(walltime="10m")
    cluster.wait()
    job = listing(system, cluster.job_id)
    node = ["--include", job["nodelist"], "--states=all", "--no-header", "--format={ncores}"]
    assert str(job["ncores"]) == system.flux("resource", "list", *node)


def test_an_unknown_queue_is_refused(system):
    with pytest.raises(SubmissionRefused, match="There is no queue 'no-such-queue'"):
        system.start(queue="no-such-queue")
    assert not MPICluster.list(all=True)


def test_a_request_that_can_never_run_says_so(system):
    with pytest.raises((ClusterFailed, SubmissionRefused), match=r"(?s)never|refused.*unsatisfi"):
        system.start(cpus_per_task=100_000).wait()


def test_more_memory_than_the_node_has_is_not_pretended(system):
    cluster = system.start(memory="900T")
    with pytest.raises(ClusterFailed, match=r"could not start.*memory=900T is more than \S+ has"):
        cluster.wait()


def test_a_workdir_that_the_nodes_cannot_see_is_the_cause(system, need, hidden_folder):
    need("site", "SLURM_SITE_INSIDE" in os.environ)
    cluster = system.start(workdir=hidden_folder)
    with pytest.raises(ClusterFailed, match="is not visible from the nodes"):
        cluster.wait()


def test_a_job_is_adopted_when_the_reply_is_lost(system, monkeypatch):
    lose = '$REAL "$@" >>ids; echo "flux-batch: ERROR: Connection reset by peer" >&2; exit 1'
    fake_command(monkeypatch, "flux", f'[ "$2" = batch ] || exec $REAL "$@"; {lose}')
    cluster = system.start(flux_extra="--urgency=hold")
    assert [cluster.job_id] == Path("ids").read_text().replace("ƒ", "f").split()


def test_a_stranger_with_our_id_is_left_alone(system):
    cluster = system.start(flux_extra="--urgency=hold")
    stranger = system.own(system.submit("true", "--urgency=hold"))
    system.cancel(cluster.job_id)
    (id_file,) = cluster.workdir.rglob("id")
    id_file.write_text(stranger)
    MPICluster.list(all=True)[0].close()
    assert system.has_job(stranger)


def test_dependents_are_found_however_their_parent_s_id_was_typed(system):
    cluster = system.start(flux_extra="--urgency=hold")
    children = [
        system.submit_plain("true", after=system.flux("job", "id", f"--to={form}", cluster.job_id))
        for form in ("dec", "hex", "dothex", "words")
    ]
    cluster.close(dependents=True)
    assert [listing(system, child)["status"] for child in children] == ["CANCELED"] * 4


def test_a_cluster_started_in_a_user_s_job_goes_to_the_site_and_outlives_it(system):
    Path("start.py").write_text(system.call(nworkers=2, flux_extra="--urgency=hold"))
    outer = system.own(system.flux("batch", "--nslots=1", "--wrap", sys.executable, "start.py"))
    until(lambda: not system.has_job(outer))
    assert system.has_job(MPICluster.load().job_id)


def test_a_script_that_is_submitted_by_hand_runs_and_loads(system):
    Path("job.sh").write_text(system.start(submit=False).job_script)
    job_id = system.own(system.flux("batch", "job.sh"))
    until(MPICluster.list)
    cluster = MPICluster.load()
    cluster.wait()
    assert (cluster.job_id, cluster.status) == (job_id, "R")
    cluster.close()
    assert ended(cluster).status is None
