"""Flux's commands and parsers, against replies recorded from a real one. These need no Flux."""

import json
import shlex
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from replay import Recording, answering

from mpicluster import InvalidRequest, MPICluster, SubmissionRefused
from mpicluster.batch import Job, Mpi
from mpicluster.batch.runner import Reply
from mpicluster.batch.systems import flux
from mpicluster.batch.systems.flux import SYSTEM
from mpicluster.errors import Unanswered

REAL = Recording(Path(__file__).with_name("replies.json"))
IDS = REAL.ids
JOB = Job("job0-x", Path("/my runs/job0-x"), "demo", cpus=1)
SCRIPT = Path("job.sh")
PIECES = st.sampled_from(["'", '"', "'''", '"""', *"\\ #;&(|<é$a"])
TEXT = st.lists(PIECES | st.characters(exclude_categories=["Cc", "Cs"]), min_size=1).map("".join)


def lines(**fields):
    return [line.removeprefix("# flux: ") for line in SYSTEM.directives(JOB._replace(**fields))]


def fit(**fields):
    """On the recorded site, whose queue express allows an hour and two nodes."""
    with REAL.playing("fit"):
        return SYSTEM.fit([JOB, JOB._replace(**fields)])[1]


def test_every_keyword_becomes_a_directive():
    asked = {"nodes": 2, "cpus": 4, "gpus": 1, "walltime": 90}
    assert lines(**asked, account="a", queue="q", after=("f2", "3")) == [
        *("--job-name=demo", "--bank=a", "--queue=q", "--nodes=2", "--nslots=2"),
        *("--cores-per-slot=4", "--gpus-per-slot=1", "--time-limit=90s"),
        *("--cwd='/my runs/job0-x'", "--output='/my runs/job0-x/log'"),
        *("--setopt=output.mode=append", "--dependency=afterok:f2", "--dependency=afterok:3"),
    ]
    assert "--exclusive" in lines(cpus=None)


def test_the_user_s_directives_replace_ours_but_dependencies_add_up():
    extra = ("# flux: -t 2 -c8", "-o cpu-affinity=off", "--dependency=afterany:f3")
    written = lines(extra=extra, skip=("bank",), account="a", after=("f2",))
    assert not [line for line in written if line.startswith(("--time", "--cores", "--bank"))]
    assert {"--setopt=output.mode=append", "--dependency=afterok:f2", *extra[1:]} <= set(written)
    job = fit(extra=extra)
    assert (job.walltime, job.cpus) == (120, 8)


def test_a_job_with_no_folder_carries_its_token_in_its_name():
    assert lines(folder=None, extra=("--job-name=mine",))[-1] == "--job-name=mine.job0-x"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"queue": "expres"}, "did you mean express"),
        ({"queue": "express", "walltime": 3601}, "walltime=01:00:01 is above the limit"),
        ({"extra": ("-q express",), "nodes": 3}, "nworkers=3 is above.*2 nodes"),
        ({"extra": ("-N2",)}, "with nworkers"),
        ({"extra": ("--cwd=/x",)}, "cd in job_extra"),
        ({"extra": ("--bank='open",)}, "No closing quotation"),
        ({"folder": Path("/{{id}}")}, "template"),
        ({"after": ("f2?x=1",)}, "not a Flux job id"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_reason_on_any_rung(fields, reason):
    with pytest.raises(InvalidRequest, match=reason):
        SYSTEM.directives(fit(**fields))


@pytest.mark.parametrize(
    ("own", "seconds"), [({}, 600), ({"duration": "2d"}, 172800), ({"duration": 0}, None)]
)
def test_the_default_queue_s_limit_beats_the_site_s(own, seconds):
    policy = {"limits": {"duration": 600}, "jobspec": {"defaults": {"system": {"queue": "q"}}}}
    configuration = {"policy": policy, "queues": {"q": {"policy": {"limits": own}}}}
    with answering(Reply(0, json.dumps(configuration), "")):
        assert SYSTEM.max_walltime(JOB) == seconds


def test_memory_is_the_workers_own_limit_and_the_script_says_so():
    with answering(Reply(0, "{}", "")):
        script = MPICluster.flux(memory="2G", submit=False).job_script
    assert "# Flux does not reserve memory: it is the workers that keep to 2048M" in script
    total, cores = psutil.virtual_memory().total, psutil.cpu_count(logical=False) or 1
    assert SYSTEM.allocation(JOB._replace(memory=2**28)) == (1, 2**28)
    assert SYSTEM.allocation(JOB) == (1, total // cores)
    assert SYSTEM.allocation(JOB._replace(cpus=None)) == (None, None)
    with pytest.raises(InvalidRequest, match="cannot choose nodes by their memory"):
        SYSTEM.allocation(JOB._replace(memory=total + 1))


def test_the_ranks_start_in_the_job_s_own_instance_and_outlive_the_first():
    command = SYSTEM.launcher(JOB._replace(nodes=2), Mpi("MPICH", "5.0.2", None, True)).command
    assert command[:4] == ["flux", "run", "--nodes=2", "--ntasks=2"]
    assert "--setopt=exit-timeout=none" in command


def test_a_submission_gives_the_id_in_ascii_or_the_refusal():
    with REAL.playing("submit"):
        assert SYSTEM.submit(JOB, SCRIPT) == IDS["running"]
    assert IDS["running"].isascii()
    with REAL.playing("refused"), pytest.raises(SubmissionRefused, match="unrecognized arguments"):
        SYSTEM.submit(JOB, SCRIPT)
    assert flux.parse_submission(REAL.sample("submit in the C locale").out) == "fH6BkwDy"


@pytest.mark.parametrize("case", [case for case in REAL.samples if "refused" in case])
def test_no_refusal_is_taken_for_a_lost_reply(case):
    with answering(REAL.sample(case)), pytest.raises(SubmissionRefused, match="ERROR"):
        SYSTEM.submit(JOB, SCRIPT)


def test_one_query_tells_of_every_job():
    expected = {
        "running": ("running", None, ""),
        "held": ("queued", None, "Held"),
        "closed": ("queued", None, ""),
        "child": ("queued", None, "Dependency after-success"),
        "impossible": ("ended", "refused", "FAILED unsatisfiable req"),
        "finished": ("ended", "finished", "COMPLETED"),
    }
    with REAL.playing("poll"):
        seen = SYSTEM.poll([IDS[key] for key in (*expected, "unknown")])
    assert seen.keys() == {IDS[key] for key in expected}
    for key, words in expected.items():
        job = seen[IDS[key]]
        assert (job.state, job.cause, job.reason[:24]) == words
        assert f"job0-{key}" in job.mark
    with REAL.playing("poll: unknown") as job_id:
        assert SYSTEM.poll([job_id]) == {}


def test_a_queued_job_tells_when_it_should_start():
    (job,) = flux.parse_jobs(REAL.sample("poll as JSON: queued")).values()
    assert flux.parse_state(job).expected_start.startswith("2026-12-2")


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        *[(job, job) for job in ("finished", "crash", "walltime", "node failure")],
        *[(job, "cancelled") for job in ("running", "held", "child")],
        ("no log", "crash"),
    ],
)
def test_the_listing_tells_the_cause(job, cause):
    with REAL.playing(f"ended: {job}") as job_id:
        assert SYSTEM.poll([job_id])[job_id].cause == cause


def test_a_job_is_found_by_its_token():
    for token, job_id in (("job0-held", IDS["held"]), ("job0-other", None)):
        with REAL.playing("find"):
            assert SYSTEM.find(token) == job_id


def test_dependents_come_leaves_first_however_their_parents_were_spelt():
    with REAL.playing("dependents"):
        assert SYSTEM.dependents([IDS["running"]]).doomed == [IDS["grandchild"], IDS["child"]]


def test_a_singleton_waits_for_the_earlier_jobs_of_its_name():
    listed = [{"name": "a"}, {"name": "b"}, {"name": "a", "dependencies": ["singleton"]}]
    jobs = {flux.f58(number): flux.Listing(number, **job) for number, job in enumerate(listed)}
    assert [(job.id, job.all_of) for job in flux.parse_waiting(jobs, {})] == [("f3", {"f1"})]


@pytest.mark.parametrize("scene", ["cancel", "cancel: ended", "cancel: unknown"])
def test_cancelling_a_job_that_is_gone_is_no_error(scene):
    with REAL.playing(scene) as job_id:
        assert SYSTEM.cancel(job_id) is None


@pytest.mark.parametrize("what", ["poll", "find", "cancel"])
def test_a_broker_that_is_down_gives_no_answer_rather_than_no_job(what):
    with REAL.playing(f"down: {what}") as last, pytest.raises(Unanswered):
        getattr(SYSTEM, what)([last] if what == "poll" else last)


def test_a_job_that_could_not_be_looked_up_is_not_gone():
    with pytest.raises(Unanswered, match="rpc: "):
        flux.parse_jobs(Reply(0, '{"jobs": []}', "rpc: Function not implemented\n"))


@given(TEXT)
def test_a_value_stays_one_word(value):
    quoted = flux.quote(value)
    assert '"""' not in quoted
    assert "'''" not in quoted
    lexer = shlex.shlex(f"--x={quoted}", posix=True, punctuation_chars=True)  # as Flux sets it up
    lexer.whitespace_split, lexer.escapedquotes = True, "\"'"
    assert list(lexer) == [f"--x={value}"]


@given(st.integers(0, 2**64 - 1), st.integers(0, 2**64 - 1))
def test_every_id_has_its_own_spelling_that_is_read_back(number, other):
    id = flux.f58(number)
    assert flux.parse_submission(f"A banner\nƒ{id[1:]}\n") == id
    assert (id == flux.f58(other)) == (number == other)


@given(st.data())
def test_a_reply_that_is_cut_short_is_no_answer(data):
    out = REAL.scenes["poll"][0]["stdout"].strip()
    with pytest.raises(Unanswered):
        flux.parse_jobs(Reply(0, out[: data.draw(st.integers(0, len(out) - 1))], ""))
