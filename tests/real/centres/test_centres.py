"""The ordinary uses, under the rules of each kind of centre in tests/site/centres."""

import os
import re
import tempfile
from pathlib import Path

import pytest
import tasks
from distributed import Client
from support import cli, ended, fake_command, python, until, until_fabric_is_up
from systems import output

from mpicluster import ClusterFailed, MPICluster, SubmissionRefused

#: The queue with the strictest rules.
STRICT = {"whole-nodes": "debug", "diskless": "short", "qos-queues": "debug", "no-memory": "normal"}
only_at = pytest.mark.centres.with_args
everywhere = only_at(*STRICT)


@pytest.fixture
def start(centre):
    """With no more than an account, a queue, and what the site's guide demands of every job."""
    demanded = {"slurm_extra": "-C cpu"} if centre == "qos-queues" else {}
    return lambda queue=STRICT[centre], **more: MPICluster.slurm("ab1234", queue, **demanded | more)


def directives(cluster):
    return re.findall(r"^#SBATCH (.*)", cluster.job_script, re.M)


def queue():
    return output("squeue", "--noheader", "--states=pending,running", "--format=%i").split()


@everywhere
def test_two_arguments_are_enough(centre, start, slurm, notices):
    cluster = start(name="plain")
    spill = Client(cluster).run(lambda dask_worker: dask_worker.local_directory)
    assert (cluster.info().cores, len(cluster.info().jobs)) == (48, 1)
    assert start(name="plain", reuse=True).job_id == cluster.job_id
    if centre == "no-memory":
        assert notices().count("left out") == 1
    else:
        assert "the default walltime is cut" in notices()
    assert all(place.startswith("/tmp/") != (centre == "diskless") for place in spill.values())

    job_id = cluster.job_id
    cluster.close()
    assert (cluster.info().cause, queue()) == ("stopped", [])
    if centre == "whole-nodes":
        assert slurm.state(job_id) == "COMPLETING"


@everywhere
def test_a_ladder_is_climbed_though_only_one_job_may_run(start, notices):
    cluster = start(cpus_per_task=1, memory=["500M", "1500M"])
    assert "the head runs on this host" in notices()
    client = Client(cluster)
    small = client.map(abs, range(-3, 0))
    assert client.gather(small) == [3, 2, 1]
    assert client.submit(tasks.fill_memory, 450).result(timeout=100) == 450
    assert client.submit(tasks.fill_memory, 1100).result(timeout=100) == 1100
    assert client.gather(small) == [3, 2, 1]
    assert [attempt.cause for attempt in cluster.attempts] == ["out of memory", None]


@everywhere
def test_adapt_grows_from_nothing_and_shrinks_again(start):
    cluster = start(nworkers=0, cpus_per_task=1)
    cluster.adapt(0, 2)
    with Client(cluster) as client:
        assert client.gather(client.map(abs, range(-50, 0)))[0] == 50
    until(lambda: not queue())
    assert cluster.status == "R"


@only_at("whole-nodes", "diskless")
def test_a_head_that_blocks_its_workers_is_obeyed_and_named(start, notices):
    cluster = start(head="job", cpus_per_task=1)
    assert re.search(r"keep its workers from starting: QOS \w+ allows you one job", notices())
    with pytest.raises(ClusterFailed, match=r'(?s)allows you one job.*head="here"'):
        cluster.wait()
    ended(cluster)


@only_at("diskless")
def test_pools_take_turns_where_one_job_is_allowed(start, notices):
    pools = {"a": {}, "b": {}}
    start(pools=pools, submit=False)
    assert "the pools a and b cannot run at once: QOS short allows you one job" in notices()
    cluster = start(pools=pools, nworkers=0, cpus_per_task=1)
    client = Client(cluster)
    for name in pools:
        cluster.adapt(0, 1, pool=name)
        with cluster.pool(name):
            future = client.submit(tasks.worker_name, pure=False)
        assert future.result(timeout=100).startswith(name)
        del future


@only_at("whole-nodes")
def test_the_limits_of_a_qos_count_and_the_head_gets_a_walltime_within_them(start):
    with pytest.raises(SubmissionRefused, match="above the limit of QOS debug, 00:30:00"):
        start(walltime=["10m", "40m"])
    with pytest.raises(SubmissionRefused, match="above the limit of QOS standard, 02:00:00"):
        start(None, walltime="3h")
    assert "--time=02:00:00" in directives(start("batch", head="job", submit=False))


@only_at("diskless", "qos-queues")
def test_the_head_has_a_job_of_its_own_where_nodes_are_shared(centre, start):
    shared = {"diskless": "serial", "qos-queues": "shared"}[centre]
    for keywords in ({"queue": shared, "cpus_per_task": 1}, {"head_options": {"queue": shared}}):
        head = directives(start(memory=["1G", "2G"], submit=False, **keywords))
        assert {"--cpus-per-task=1", "--mem=2048M"} < set(head)
        assert {f"--partition={shared}", f"--qos={shared}"} & set(head)


@only_at("diskless")
def test_a_home_folder_that_the_nodes_lack_is_named(start, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/home") as home:
        monkeypatch.setenv("HOME", home)
        for keywords in ({"workdir": f"{home}/run"}, {"python": f"{home}/env/bin/python"}):
            cluster = start("serial", cpus_per_task=1, **keywords)
            with pytest.raises(ClusterFailed, match=f"lack your home folder, {home}. Set MPIC"):
                cluster.wait()
            cluster.close()


@only_at("qos-queues")
def test_the_filter_chooses_the_partition_and_its_refusals_are_shown(start):
    assert "--time=00:20:00" in directives(start(None, walltime="20m", submit=False))
    assert "--time=01:00:00" in directives(start("regular", submit=False))
    for keywords, words in [
        ({"slurm_extra": []}, "Name the kind of node, with -C cpu."),
        ({"slurm_extra": [], "head": "here"}, "Name the kind of node, with -C cpu."),
        ({"queue": ["regular", "interactive"]}, "The interactive queue takes no batch jobs."),
        ({"queue": "shared", "nworkers": 2}, "above the limit of QOS shared, 1 node"),
        ({"queue": "regualr"}, "did you mean regular?"),
    ]:
        with pytest.raises(SubmissionRefused, match=re.escape(words)):
            start(**keywords)
    assert (queue(), list(Path("home").rglob("*.json"))) == ([], [])


@only_at("qos-queues")
def test_a_qos_is_found_while_accounting_does_not_answer(start, monkeypatch):
    fake_command(monkeypatch, "sacctmgr", "echo 'Problem talking to the database' >&2; exit 1")
    assert "--qos=regular" in directives(start("regular", submit=False))


@only_at("qos-queues")
def test_a_queue_that_takes_no_scripts_is_used_through_an_allocation(centre):
    Path("work.py").write_text(
        "from distributed import Client; print(Client().submit(abs, -7).result())"
    )
    salloc = ["salloc", "-A", "ab1234", "--qos=interactive", "-C", "cpu", "--time=10"]
    assert output(*salloc, "mpicluster", "run", "--system=allocation", "work.py") == "7"


@only_at("no-memory")
def test_a_refusal_on_a_node_shows_all_of_the_sites_words(start):
    cluster = start()
    cluster.wait()
    cluster.scale(2)
    with pytest.raises(ClusterFailed, match=r'(?s)login hosts only.*user guide.*head="here"'):
        cluster.wait()


@only_at("no-memory", "qos-queues")
def test_after_the_doctor_has_saved_no_argument_is_needed(centre, folder, monkeypatch):
    monkeypatch.setenv("DASK_CONFIG", str(folder / "dask"))
    demanded = ["--slurm-extra=-C cpu"] if centre == "qos-queues" else []
    out = cli("doctor", "--system=slurm", "--save", "-A", "ab1234", "-p", STRICT[centre], *demanded)
    assert ('head: "here"' in out.stdout) == ('- "--mem"' in out.stdout) == (centre == "no-memory")
    done = python("""
        from mpicluster import MPICluster
        with MPICluster.slurm() as cluster:
            cluster.scale(2)
            cluster.wait()
            print(cluster.info().nodes)
    """)
    assert (done.stdout, "left out" in done.stderr) == ("2\n", False)


@pytest.fixture
def fabric(centre):
    """An ib0 on each node, which the login host lacks."""
    output("ip", "link", "add", "fabric", "up", "type", "bridge")
    for number in "123":
        node, port = f"node{number}", f"port{number}"
        output("ip", "link", "add", port, "type", "veth", "peer", "name", "ib0", "netns", node)
        output("ip", "link", "set", port, "master", "fabric", "up")
        output("ip", "-n", node, "addr", "add", f"10.78.0.{number}/24", "dev", "ib0")
        output("ip", "-n", node, "link", "set", "ib0", "up")
    until_fabric_is_up("node1", "node2", "node3")
    yield
    for name in ("port1", "port2", "port3", "fabric"):
        output("ip", "link", "delete", name)


@only_at("diskless")
def test_a_head_on_the_login_host_leaves_the_workers_on_the_fabric(fabric, start):
    cluster = start("standard", nworkers=2, cpus_per_task=1, head="here")
    client = Client(cluster)
    cluster.wait()
    first, second = addresses = list(client.run(tasks.host))
    assert all("//10.78.0." in address for address in addresses)
    made = client.submit(bytes, 1000, workers=[first])
    assert client.submit(len, made, workers=[second]).result() == 1000
    assert len(client.run(os.getpid, nanny=True)) == 2
