"""PBS's commands and parsers, against replies recorded from a real server. These need no PBS."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from replay import Recording, answering
from support import fake_command

from mpicluster import InvalidRequest, MPICluster, SubmissionRefused
from mpicluster.base.units import GIB, format_hms
from mpicluster.batch import Job, Mpi, directives, runner
from mpicluster.batch.runner import Reply
from mpicluster.batch.systems.pbs import SYSTEM, pbs_replies, pbs_requests, pbs_resources
from mpicluster.errors import Unanswered

REAL = Recording(Path(__file__).with_name("replies.json"))
IDS = REAL.ids
JOB = Job("job0-x", None, "demo", cpus=1)
SCRIPT = Path("job.sh")
TEXT = st.text(st.characters(exclude_categories=["Cc", "Cs"]), min_size=1)
MPICH = Mpi("MPICH", "5.0.2", "/mpi/mpiexec", True)


def lines(**fields):
    return [line.removeprefix("#PBS ") for line in SYSTEM.directives(JOB._replace(**fields))]


def fit(**fields):
    """On the recorded site, whose queue express allows an hour and 8gb for a job."""
    calls = iter(REAL.scenes["fit"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            pbs_resources, "_describe", lambda *_: pbs_replies.parse_records(next(calls)["stdout"])
        )
        return SYSTEM.fit([JOB, JOB._replace(**fields)])[1]


def test_every_keyword_becomes_a_directive():
    asked = {"nodes": 2, "cpus": 4, "memory": 10**9, "gpus": 1, "walltime": 172800}
    names = {"account": "a b", "queue": "q", "after": ("1.x", "2"), "folder": Path("/w")}
    assert lines(**asked, **names) == [
        *("-N demo", "-A 'a b'", "-q q", "-l select=2:ncpus=4:mpiprocs=1:mem=954mb:ngpus=1"),
        *("-l place=scatter", "-l walltime=48:00:00", "-W depend=afterok:1.x:2", "-j oe"),
        *("-o /dev/null", "-S /bin/bash", "-r n", "-v MPICLUSTER_PBS_TOKEN=job0-x"),
    ]


def test_the_user_s_directives_replace_ours_resource_by_resource():
    extra = ("#PBS -l walltime=60,filesystems=home", "-v A=1")
    written = lines(extra=extra, skip=("mem", "-l place", "-S"), memory=GIB)
    assert [line for line in written if re.match("-[lS]", line)] == [
        "-l select=1:ncpus=1:mpiprocs=1",
        "-l walltime=60,filesystems=home",
    ]
    assert written[-1] == "-v MPICLUSTER_PBS_TOKEN=job0-x,A=1"


def test_the_user_s_select_and_walltime_are_what_the_workers_get():
    job = fit(nodes=2, extra=("-l select=2:ncpus=8:mem=3gb:model=rome -l walltime=1:30",))
    assert (job.cpus, job.memory, job.walltime) == (8, 3 * GIB, 90)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"queue": "expres"}, "did you mean express"),
        ({"queue": "express", "walltime": 3601}, "walltime=01:00:01 is above the limit"),
        (
            {"queue": "express", "nodes": 2, "memory": 5 * GIB},
            "5G on each of 2 nodes.*express, 8192M",
        ),
        ({"extra": ("-l select=1+2:ncpus=1",)}, "one chunk for each node"),
        ({"extra": ("-J 1-3",)}, "cannot be an array"),
        ({"extra": ("-W depend=afterany:1",), "after": ("2",)}, "would replace after="),
        ({"extra": ("-A 'open",)}, "No closing quotation"),
        ({"skip": ("-v",)}, "cannot be skipped"),
        ({"after": ("1 -I",)}, "not a PBS job id"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_reason_on_any_rung(fields, reason):
    with pytest.raises(InvalidRequest, match=reason):
        SYSTEM.directives(fit(**fields))


def test_whole_nodes_get_all_that_the_queue_allows():
    with REAL.playing("fit"):
        (job,) = SYSTEM.fit([JOB._replace(cpus=None, nodes=2, queue="express")])
    assert {"-l select=2:ncpus=48:mpiprocs=1:mem=4096mb", "-l place=scatter:exclhost"} <= set(
        SYSTEM.own_directives(job)
    )


def test_a_whole_node_is_the_commonest_kind_that_serves_the_queue():
    def vnode(host, cpus, memory, label):
        values = {"host": host, "ncpus": cpus, "mem": memory, "Qlist": label}
        return {f"resources_available.{key}": value for key, value in values.items()}

    nodes = [vnode(host, "4", "100gb", "cpu,all") for host in "aabb"]  # two vnodes on each
    nodes += [vnode("c", "8", "199gb", "cpu"), vnode("d", "64", "999gb", "gpu")]
    nodes += [vnode("e", "2", "1gb", "") | {"queue": "small"}, vnode("login", "0", "1gb", "")]
    vnodes = dict(enumerate(nodes))
    assert pbs_resources.usual_node(vnodes, "q", {"default_chunk.ncpus": "1"}) == (8, 199 * GIB)
    assert pbs_resources.usual_node(vnodes, "q", {"default_chunk.Qlist": "gpu"}) == (64, 999 * GIB)
    assert pbs_resources.usual_node(vnodes, "small", {}) == (2, GIB)
    assert pbs_resources.usual_node(vnodes, "q", {"default_chunk.Qlist": "none"}) == (0, 0)


def test_a_submission_gives_the_id_or_the_refusal():
    with REAL.playing("submit"):
        assert SYSTEM.submit(JOB, SCRIPT) == IDS["running"]
    with REAL.playing("refused"), pytest.raises(SubmissionRefused, match="Unknown resource"):
        SYSTEM.submit(JOB, SCRIPT)
    assert (
        pbs_replies.parse_submission("Welcome, 3.5 hours left\n0.pbs1.site.org\n")
        == "0.pbs1.site.org"
    )


@pytest.mark.parametrize("case", [case for case in REAL.samples if "refused" in case])
def test_no_refusal_is_taken_for_a_lost_reply(case):
    with answering(REAL.sample(case)), pytest.raises(SubmissionRefused, match="qsub: "):
        SYSTEM.submit(JOB, SCRIPT)


def test_one_query_tells_of_every_job_whatever_its_variables_hold():
    keys = ("running", "held", "closed", "impossible", "child", "finished", "unknown")
    assert "job_state = F" in REAL.scenes["poll"][0]["stdout"]  # within a variable
    with REAL.playing("poll"):
        seen = SYSTEM.poll([IDS[key] for key in keys])
    assert {job.mark: (job.state, job.reason[:25], job.never_starts) for job in seen.values()} == {
        "job0-running": ("running", "", False),
        "job0-held": ("queued", "Held by the user", False),
        "job0-closed": ("queued", "Not Running: Queue not st", False),
        "job0-impossible": ("queued", "Can Never Run: Insufficie", False),
        "job0-child": ("queued", "Dependency", False),
    }
    with REAL.playing("poll: unknown") as job_id:
        assert SYSTEM.poll([job_id]) == {}


def test_a_job_whose_parent_was_deleted_before_it_ran_is_hopeless():
    with REAL.playing("stranded") as job_id:
        seen = SYSTEM.poll([job_id])[job_id]
    assert seen.never_starts
    assert IDS["held"] in seen.reason


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        *[(job, job) for job in ("finished", "crash", "walltime", "out of memory")],
        *[(job, job) for job in ("preempted", "node failure")],
        *[(job, "cancelled") for job in ("running", "held", "child")],
    ],
)
def test_history_tells_the_cause_but_not_of_another_job_with_the_id(job, cause):
    with REAL.playing(f"ended: {job}") as job_id:
        assert SYSTEM.history(job_id, f"job0-{job.replace(' ', '-')}").cause == cause
    with REAL.playing(f"ended: {job}") as job_id:
        assert SYSTEM.history(job_id, "job0-other") is None


def test_without_history_the_log_tells_the_cause():
    with REAL.playing("history is off") as job_id:
        assert SYSTEM.history(job_id, "") is None
    log = REAL.sample("log of the job killed at walltime").out.splitlines()
    assert SYSTEM.sign_in_log(log)[0] == "walltime"


def test_a_job_is_found_by_its_token():
    for token, job_id in (("job0-held", IDS["held"]), ("other", None), ("job0-hel", None)):
        with REAL.playing("find"):
            assert SYSTEM.find(token) == job_id


def test_dependents_come_leaves_first():
    with REAL.playing("dependents"):
        assert SYSTEM.dependents([IDS["running"]]).doomed == [IDS["grandchild"], IDS["child"]]
    depend = "afterok:1.a.org\\:15001@a.org\\:15001:2.a@a,beforeany:3.a@a,on:1"
    assert pbs_replies.parents_of({"depend": depend}) == ["1.a.org", "2.a"]


def test_wrapped_values_are_joined():
    (case,) = [case for case in REAL.samples if "wrapped" in case]
    assert pbs_replies.parse_jobs(REAL.sample(case))["14.login"]["depend"].endswith(
        "beforeany:18.login@login,beforenotok:19.login@login"
    )


@pytest.mark.parametrize("scene", ["cancel", "cancel: ended", "cancel: unknown"])
def test_cancelling_a_job_that_is_gone_is_no_error(scene):
    with REAL.playing(scene) as job_id:
        assert SYSTEM.cancel(job_id) is None


@pytest.mark.parametrize("what", ["poll", "find", "cancel", "submit"])
def test_a_server_that_is_down_gives_no_answer_rather_than_no_job(what):
    with REAL.playing(f"down: {what}") as last, pytest.raises(Unanswered, match="connect"):
        getattr(SYSTEM, what)(*{"poll": [[last]], "submit": [JOB, SCRIPT]}.get(what, [last]))


def test_the_qstat_of_another_batch_system_does_not_make_jobs_vanish():
    with answering(Reply(0, "", "")), pytest.raises(Unanswered, match="no job"):
        SYSTEM.poll(["1.login"])


def test_mpich_reaches_the_other_nodes_through_pbs(monkeypatch, folder):
    Path("nodes").write_text("n1\nn1\nn2\n")
    monkeypatch.setenv("PBS_NODEFILE", "nodes")
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    fake_command(monkeypatch, "pbs_tmrsh", 'echo "$1"; shift; exec env -i "$@"')
    command = list(SYSTEM.launcher(JOB._replace(nodes=2), MPICH).command)
    assert command[:7] == ["/mpi/mpiexec", "-n", "2", "-hosts", "n1,n2", "-ppn", "1"]
    agent = command[command.index("-launcher-exec") + 1]
    said = subprocess.check_output([agent, "n2", '"echo"', '"$PATH"'], text=True)
    assert said.splitlines() == ["n2", os.environ["PATH"]]


def test_open_mpi_passes_on_our_variables_and_cannot_shadow_qsub(monkeypatch, folder):
    Path("nodes").write_text("n1\nn2\n")
    monkeypatch.setenv("PBS_NODEFILE", "nodes")
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    fake_command(monkeypatch, "pbs_tmrsh", "")
    command, env = SYSTEM.launcher(JOB._replace(nodes=2), MPICH._replace(vendor="Open MPI"))
    passed = env["OMPI_MCA_mca_base_env_list"].split(";")
    assert "MPICLUSTER_HOME" in passed
    assert "PBS_NODEFILE" not in passed
    given = {name: env[name] for name in passed if name in env} | {"PATH": "/usr/bin"}
    rank = [*command[command.index("/bin/bash") :], "printenv", "PATH"]
    assert subprocess.check_output(rank, env=given, text=True).strip() == os.environ["PATH"]


def test_the_script_is_valid_bash_and_keeps_what_pbs_said(monkeypatch):
    fake_command(monkeypatch, "qstat", "exit 1")
    said = "=>> PBS: job killed: mem 530000kb exceeded limit 204800kb"
    cluster = MPICluster.pbs(nworkers=2, cpus_per_task=1, submit=False, job_extra="exit 3")
    SCRIPT.write_text(cluster.job_script)
    Path("spool").write_text(said + "\n")
    fake_command(monkeypatch, "pbsdsh", "echo 'error 17000 on spawn' >&2")
    with open("spool", "a") as spool:
        env = os.environ | {"PBS_JOBID": "1.login"}
        assert subprocess.run(["bash", SCRIPT], env=env, stderr=spool).returncode == 3
    (log,) = cluster.workdir.rglob("log")
    causes = [SYSTEM.sign_in_log([line])[0] for line in log.read_text().splitlines()]
    assert causes == ["node failure", "out of memory"]
    fake_command(monkeypatch, "qstat", 'echo "qstat: Unknown Job Id 1.login" >&2; exit 153')
    assert MPICluster.load(cluster.workdir).info().cause == "out of memory"


@settings(max_examples=15)
@given(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])))
def test_the_submitter_s_variables_arrive_unchanged_but_not_the_outer_job_s(value):
    env = {"ODD": value, "PBS_JOBID": "1.x", "MINE": "no", "not a name": ""}
    Path("environment").write_bytes(
        runner.exports(env, pbs_requests.OWN_VARIABLES, ["MINE"]).encode()
    )
    show = '. ./environment && printf %s "$ODD$PBS_JOBID$MINE"'
    assert subprocess.check_output(["bash", "-c", show], env={}) == value.encode()


@given(TEXT)
def test_a_value_stays_one_word(value):
    assert list(pbs_requests.settings(f"-A {shlex.quote(value)} -V")) == [("-A", value), ("-V", "")]


@given(st.text())
def test_every_name_is_made_legal_and_a_legal_one_is_kept(name):
    legal = pbs_requests.legal_name(name)
    assert re.fullmatch(r"\w[\w+.-]{0,229}", legal, re.ASCII)
    assert pbs_requests.legal_name(legal) == legal


@given(st.integers(0, sys.maxsize))
def test_times_and_sizes_are_read_in_pbs_s_units(number):
    assert directives.seconds(format_hms(number)) == directives.seconds(str(number)) == number
    sizes = [pbs_replies.parse_size(f"{number}{unit}") for unit in ("", "kb", "G", "mw")]
    assert sizes == [number, number * 2**10, number * 2**30, number * 2**23]


@given(st.data())
def test_a_reply_that_is_cut_or_garbled_gives_states_or_no_answer(data):
    out = REAL.scenes["poll"][0]["stdout"]
    cut = data.draw(st.integers(0, len(out)))
    with suppress(Unanswered):
        for job in pbs_replies.parse_jobs(Reply(0, out[:cut] + data.draw(st.text()), "")).values():
            assert pbs_replies.parse_state(job).state != "ended"


@pytest.mark.parametrize("status", [0, 153])
def test_a_sites_cache_is_passed_by_and_understood(monkeypatch, status):
    words = "echo qstat: Unknown Job Id 1.x; echo qstat: 2.x Job has finished, use -x or -H"
    fake_command(monkeypatch, "qstat", f"echo $QSCACHE_BYPASS >bypass; {words}; exit {status}")
    assert SYSTEM.poll(["1.x", "2.x"]) == {}
    assert Path("bypass").read_text() == "true\n"


def test_totals_and_a_project_take_the_place_of_chunks_and_an_account():
    asked = {"nodes": 2, "cpus": 48, "memory": GIB, "account": "ab12"}
    assert lines(**asked, skip=("select", "-A"))[1:4] == ["-P ab12", "-l ncpus=96", "-l mem=2048mb"]
    own = lines(**asked, extra=("-l ncpus=8,jobfs=10GB",))
    assert not [line for line in own if re.search("select|place|ncpus=96", line)]
    assert fit(nodes=2, extra=("-l ncpus=8",)).cpus == 4
