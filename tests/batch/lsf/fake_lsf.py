"""Stands in for LSF's commands, which cannot be had for a test. It is run under each one's name,
keeps a file for each job in $FAKE_LSF, and answers as the pages named below say (IBM Spectrum LSF
10.1 Command Reference). A job runs, on this host, only when the test calls `dispatch`."""

import json
import os
import re
import shlex
import signal
import sys
from pathlib import Path

STATE = Path(os.environ["FAKE_LSF"])
#: "bjobs -o": the fields that we may ask for.
FIELDS = "jobid stat job_name job_description sub_cwd pend_reason exit_reason exit_code dependency"
FIELDS += " runtimelimit run_time"
#: "bsub": the options that we may give, and whether each takes a value.
OPTIONS = dict.fromkeys(["-J", "-P", "-q", "-n", "-R", "-M", "-gpu", "-W", "-w", "-o", "-Jd"], True)
OPTIONS |= dict.fromkeys(["-x", "-hl", "-ti", "-rn"], False)


def load(job_id):
    path = STATE / f"{job_id}.json"
    return json.loads(path.read_text()) if path.exists() else None


def save(job_id, **changes):
    temporary = STATE / f"{os.getpid()}.tmp"
    temporary.write_text(json.dumps((load(job_id) or {}) | changes))
    temporary.replace(STATE / f"{job_id}.json")


def ids():
    return sorted(path.stem for path in STATE.glob("*.json"))


def fail(message):
    print(message, file=sys.stderr)
    sys.exit(255)


def bsub(*arguments):
    script = sys.stdin.read()
    words = shlex.split(" ".join(re.findall("^#BSUB (.*)", script, re.M))) + list(arguments)
    options = {}
    while words:
        option = words.pop(0)
        options[option] = words.pop(0) if OPTIONS[option] else ""
    if options.get("-q") == "shared" and "-x" in options:  # "bsub -x"
        fail("Queue does not accept exclusive jobs. Job not submitted.")
    for parent in re.findall(r"\(([0-9]+)\)", options.get("-w", "")):  # "bsub -w"
        if load(parent) is None:
            fail(f"{parent}: No matching job found. Job not submitted.")
    job_id = str(101 + len(ids()))
    (STATE / f"{job_id}.sh").write_text(script)
    save(
        job_id,
        jobid=job_id,
        stat="PEND",
        job_name=options.get("-J", "sh"),
        job_description=options.get("-Jd", ""),
        sub_cwd=os.getcwd(),
        dependency=options.get("-w", ""),
        pend_reason="New job is waiting for scheduling;",
    )
    print(f"Job <{job_id}> is submitted to default queue <normal>.")


def bjobs(*arguments):
    """The pages "bjobs -a", "bjobs -o" and "bjobs -json"."""
    assert arguments[:3] == ("-a", "-json", "-o")
    fields = arguments[3].split()
    assert set(fields) <= set(FIELDS.split())
    records = [
        {field.upper(): job.get(field, "") for field in fields}
        if (job := load(job_id))
        else {"JOBID": job_id, "ERROR": f"Job <{job_id}> is not found"}
        for job_id in arguments[4:] or ids()
    ]
    print(json.dumps({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}, indent=2))


def bkill(job_id):
    """The page "bkill": SIGINT comes first."""
    job = load(job_id)
    if job is None:
        fail(f"Job <{job_id}>: No matching job found")
    if job["stat"] in ("DONE", "EXIT"):
        fail(f"Job <{job_id}>: Job has already finished")
    with open(STATE / "killed", "a") as file:
        file.write(f"{job_id}\n")
    save(job_id, exit_reason="TERM_OWNER: job killed by owner")
    if job["stat"] == "RUN":
        os.killpg(job["pid"], signal.SIGINT)
    else:
        save(job_id, stat="EXIT")
    print(f"Job <{job_id}> is being terminated")


def bqueues(option):
    assert option == "-l"
    print(Path(__file__).resolve().with_name("bqueues-l.txt").read_text())


def bhosts(*options):
    assert options[:2] == ("-X", "-w")
    print("HOST_NAME STATUS JL/U MAX NJOBS RUN SSUSP USUSP RSV")
    for host, slots in (("login", 0), ("a", 32), ("b", 32), ("big", 128), ("lost", "-")):
        print(host, "ok - ", slots, "0 0 0 0 0")


def bparams(option):
    assert option == "-a"
    print(f"\tJOB_DEP_LAST_SUB = {os.environ.get('JOB_DEP_LAST_SUB', 1)}")


def bhist(*_):
    fail("No matching job found")


def dispatch(job_id):
    """Not a command of LSF: runs the job to its end."""
    import subprocess

    job = load(job_id)
    env = os.environ | {"LSB_JOBID": job_id, "LSB_MCPU_HOSTS": "localhost 1 "}
    with subprocess.Popen(
        ["bash", STATE / f"{job_id}.sh"],
        cwd=job["sub_cwd"],
        env=env,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        save(job_id, stat="RUN", pid=process.pid, pend_reason="")
    status = process.returncode
    save(job_id, stat="EXIT" if status else "DONE", exit_code=str(status or ""))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
