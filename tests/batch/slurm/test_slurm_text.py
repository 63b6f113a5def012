"""The directives that we write for Slurm, and the replies that we read."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpicluster import MPICluster
from mpicluster.base.states import Cause, JobState
from mpicluster.batch import Job
from mpicluster.batch.runner import Reply
from mpicluster.batch.systems import slurm
from mpicluster.batch.systems.slurm import SYSTEM, parse_history
from mpicluster.errors import InvalidRequest, SubmissionDeferred, SubmissionRefused

pytestmark = pytest.mark.usefixtures("no_site")

SPECIAL = st.sampled_from("'\"\\#$%= -")
LINES = st.text(SPECIAL | st.characters(exclude_categories=["Cs", "Cc"]), min_size=1)
IDS = st.integers(1, 67_000_000).map(str)


def directives(**keywords):
    script = MPICluster.slurm("ab1234", "compute", submit=False, **keywords).job_script
    lines = [line for line in script.split("\n") if line.startswith("#SBATCH")]
    return [line.removeprefix("#SBATCH ") for line in lines if "--comment=" not in line]


def read_as_sbatch_does(line):
    """Its first word. A backslash escapes anywhere; outside quotes, a space or # ends the word."""
    word, quote, characters = "", None, iter(line)
    for character in characters:
        if character == "\\":
            word += next(characters)
        elif character == quote or (quote is None and character in "'\""):
            quote = None if quote else character
        elif quote is None and (character.isspace() or character == "#"):
            break
        else:
            word += character
    assert quote is None
    return word


@given(LINES)
def test_any_name_is_one_value_of_one_option(name):
    first = slurm.SYSTEM.own_directives(Job("token", None, name))[0]
    assert read_as_sbatch_does(first) == f"--job-name={name}"
    assert slurm.SYSTEM.options_in(first) == {"job-name"}


def test_with_no_cpus_given_a_job_takes_whole_nodes_and_all_their_memory():
    assert {"--exclusive", "--mem=0", "--nodes=3"} <= set(directives(nworkers=3))
    shared = directives(cpus_per_task=4)
    assert "--cpus-per-task=4" in shared
    assert not [line for line in shared if line.startswith(("--exclusive", "--mem"))]


@pytest.mark.parametrize(
    ("memory", "asked"), [("24GB", 22889), ("24 GiB", 24576), ("24g", 24576), ("1.5T", 1572864)]
)
def test_memory_is_per_node_and_rounded_up(memory, asked):
    assert f"--mem={asked}M" in directives(memory=memory, processes=2)


@pytest.mark.parametrize(
    ("extra", "added"),
    [
        (None, []),
        ([""], []),
        ("--qos=long", ["--qos=long"]),
        (["#SBATCH --qos=long", " #SBATCH\t-C ib ", "#SBATCH"], ["--qos=long", "-C ib"]),
        ("#SBATCH --qos=long\r\n\n-C ib\n", ["--qos=long", "-C ib"]),
    ],
)
def test_slurm_extra_is_taken_in_every_usual_shape(extra, added):
    assert directives(slurm_extra=extra) == directives() + added


@pytest.mark.parametrize(
    ("extra", "ours"),
    [
        ("--mem-per-cpu=500M", "--mem=1024M"),
        ("--mem 2G", "--mem=1024M"),
        ("-t 5", "--time=01:00:00"),
        ("-pgpu", "--partition=compute"),
        ("--qos=long -A other # mine", "--account=ab1234"),
        ("--gres=gpu:a100:2", "--gpus-per-node=1"),
        ("--requeue", "--no-requeue"),
        ("--time-min=5", None),
        ("--mem-bind=local", None),
        ("--gres=tmpfs:10G", None),
    ],
)
def test_a_directive_replaces_ours_for_the_same_option_and_no_other(extra, ours):
    kept = [line for line in directives(memory="1G", gpus=1) if line != ours]
    assert directives(memory="1G", gpus=1, slurm_extra=extra) == [*kept, extra]
    assert ours is None or ours in directives(memory="1G", gpus=1)


@pytest.mark.parametrize("skip", [["--mem"], "--mem", "mem", ["--mem="]])
def test_a_forbidden_option_is_skipped_and_only_the_users_own_is_sent(skip):
    assert not [line for line in directives(skip_directives=skip) if "mem" in line]
    lines = directives(memory="1G", skip_directives=skip, slurm_extra="--mem-per-cpu=500M")
    assert [line for line in lines if "mem" in line] == ["--mem-per-cpu=500M"]


@pytest.mark.parametrize("extra", ["-N 2", "--array=1-3", "--comment='open"])
def test_a_directive_that_would_break_the_job_is_refused(extra):
    with pytest.raises(InvalidRequest, match="slurm_extra: "):
        directives(slurm_extra=extra)


ADVICE = st.sampled_from(["You have 42 hours left", "sbatch: 3 nodes", "2026", "", "job 7 is old"])


@given(IDS, st.sampled_from(["", "blue", "c-2"]), st.booleans(), st.lists(ADVICE, max_size=3))
def test_only_the_id_and_its_cluster_are_taken_from_sbatch(id, cluster, is_verbose, advice):
    expected = f"{id};{cluster}" if cluster else id
    line = (
        f"Submitted batch job {expected.replace(';', ' on cluster ')}" if is_verbose else expected
    )
    assert slurm.parse_submission("\n".join([*advice, line, "Good luck, user 12", ""])) == expected


@pytest.mark.parametrize("reply", ["", "error 12", "Submitted batch job"])
def test_a_reply_with_no_id_gives_none(reply):
    assert slurm.parse_submission(reply) is None


@pytest.mark.parametrize(
    ("word", "state", "cause"),
    [
        ("PENDING", JobState.QUEUED, None),
        ("CONFIGURING", JobState.QUEUED, None),
        ("SUSPENDED", JobState.RUNNING, None),
        ("COMPLETING", JobState.ENDING, None),
        ("COMPLETED", JobState.ENDED, Cause.FINISHED),
        ("FAILED", JobState.ENDED, Cause.CRASH),
        ("TIMEOUT", JobState.ENDED, Cause.WALLTIME),
        ("OUT_OF_MEMORY", JobState.ENDED, Cause.OUT_OF_MEMORY),
        ("NODE_FAIL", JobState.ENDED, Cause.NODE_FAILURE),
        ("PREEMPTED", JobState.ENDED, Cause.PREEMPTED),
        ("CANCELLED", JobState.ENDED, Cause.CANCELLED),
    ],
)
def test_slurms_states_are_put_in_our_words(word, state, cause):
    assert slurm.parse_state(word, "None")[:2] == (state, cause)


@given(st.text().map("NEW_{}".format), st.text())
def test_a_state_that_we_have_never_seen_is_unknown_and_never_an_end(word, reason):
    seen = slurm.parse_state(word, reason)
    assert (seen.state, seen.cause, seen.never_starts) == (JobState.UNKNOWN, None, False)


def test_only_reasons_that_never_pass_are_hopeless():
    never = ["MaxMemPerLimit", "PartitionTimeLimit", "DependencyNeverSatisfied"]
    never += ["QOSMaxWallDurationPerJobLimit"]
    passing = ["Priority", "Resources", "PartitionDown", "JobHeldUser", "QOSMaxJobsPerUserLimit"]
    assert [r for r in never + passing if slurm.parse_state("PENDING", r).never_starts] == never


@pytest.mark.parametrize(
    ("id", "dependency", "all_of", "any_of"),
    [
        ("44", "afterok:35(unfulfilled)", "35", ""),
        ("45", "afterany:35(unfulfilled)", "35", ""),
        ("46", "after:35+5(unfulfilled)", "35", ""),
        ("48", "afterok:35(unfulfilled),afterok:37(unfulfilled)", "35 37", ""),
        ("49", "afterok:35(unfulfilled),afterany:37(unfulfilled)", "35 37", ""),
        ("50", "afterok:35(unfulfilled)?afternotok:37(unfulfilled)", "", "35 37"),
        ("51", "afterok:40_*(unfulfilled)", "40", ""),
        ("52", "afterok:40_2(unfulfilled)", "40", ""),
        ("53", "aftercorr:40_*(unfulfilled)", "40", ""),
        ("54", "singleton(unfulfilled)", "30", ""),
        ("55", "singleton(unfulfilled),afterok:35(unfulfilled)", "30 35", ""),
        ("56_[1-4]", "afterok:35(unfulfilled)", "35", ""),
        ("35", "(null)", "", ""),
        ("44", "afterok:35(failed)", "", ""),
        ("57", "afterok:35(failed)?afterok:37(unfulfilled)", "", "37"),
    ],
)
def test_dependencies_are_read_as_squeue_prints_them(id, dependency, all_of, any_of):
    rows = [
        ["29", "COMPLETED", "same", "(null)"],
        ["30", "RUNNING", "same", "(null)"],
        ["31", "RUNNING", "other", "(null)"],
        [id, "PENDING", "same", dependency],
        ["99", "RUNNING", "same", "(null)"],
    ]
    assert slurm.parse_waiting(rows) == [(id[:2], set(all_of.split()), set(any_of.split()))]


KINDS = st.sampled_from(["after", "afterok", "afterany", "afternotok", "aftercorr"])
TERMS = st.tuples(KINDS, IDS, st.sampled_from(["", "_*", "_3", "+5"]), st.booleans())


@given(st.lists(TERMS, min_size=1, max_size=4), st.sampled_from(",?"))
def test_the_parents_of_any_dependency_are_those_that_are_still_awaited(terms, separator):
    text = separator.join(
        f"{kind}:{id}{suffix}({'unfulfilled' if is_open else 'failed'})"
        for kind, id, suffix, is_open in terms
    )
    (job,) = slurm.parse_waiting([["7", "PENDING", "name", text]])
    parents = {id for _, id, _, is_open in terms if is_open}
    assert (job.all_of, job.any_of) == ((set(), parents) if "?" in text else (parents, set()))


@pytest.mark.parametrize(
    ("state", "killed_step", "cause"),
    [
        ("FAILED", "0", "out of memory"),
        ("FAILED", "3", "crash"),
        ("CANCELLED by 7", "0", "cancelled"),
        ("TIMEOUT", "batch", "walltime"),
    ],
)
def test_a_steps_memory_kill_explains_only_a_failure_of_our_own(state, killed_step, cause):
    out = f"5|{state}|00:20:00|00:01:07|/w/job0-a\n5.{killed_step}|OUT_OF_MEMORY||00:01:00|\n"
    seen = parse_history(out, "5", "job0-a")
    assert (seen.cause, seen.time_limit, seen.time_used) == (cause, 1200, 67)


@pytest.mark.parametrize(
    ("complaint", "passes"),
    [
        ("QOSMaxSubmitJobPerUserLimit\nJob violates accounting/QOS policy", True),
        ("AssocGrpSubmitJobsLimit\nJob violates accounting/QOS policy", True),
        ("QOSMaxWallDurationPerJobLimit\nJob violates accounting/QOS policy", False),
    ],
)
def test_a_full_quota_of_jobs_is_a_refusal_that_passes(complaint, passes):
    with pytest.raises(SubmissionRefused, match=complaint) as refusal:
        SYSTEM.submitted(Reply(1, "", complaint), None)
    assert isinstance(refusal.value, SubmissionDeferred) == passes
