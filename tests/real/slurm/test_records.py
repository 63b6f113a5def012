"""`tasks`, `logs --task` and `report`, across the ends of heads."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import tasks
from distributed import Client, wait
from support import PATIENCE, cli, ended, onlooker, until
from systems import output

from mpicluster.store import task_log

CAMPAIGN = """
    import os, distributed, mpicluster, tasks

    @mpicluster.checkpoint(folder="stored")
    def member(number):
        if number == 1:
            raise ValueError(f"{os.environ['PASSWORD']} was refused")
        if number == 2:
            tasks.wait_for("go")

    with distributed.Client() as client:
        for number in range(3):
            client.submit(member, number, pure=False).exception()
    """


def listed():
    records = json.loads(cli("tasks", "--json").stdout)
    return [(record["call"], record["state"], record["job"]) for record in records]


def test_the_commands_span_a_campaigns_continuation(slurm):
    Path("camp.py").write_text(textwrap.dedent(CAMPAIGN))
    flags = "--system slurm --cpus-per-task 1 --memory 1G --resubmit 1 --slurm-extra=--requeue"
    cli("run", "--detach", *flags.split(), "--env", "PASSWORD=hunter2", "camp.py")
    cluster = onlooker()
    first, second = (job.job for job in cluster.info().jobs)
    words = [sys.executable, "-m", "mpicluster", "logs", "--task", "member(2)", "--follow"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as follower:
        try:
            until(lambda: ("member(2)", "running", first) in listed())
            output("scontrol", "requeue", first)
            until(lambda: cli("clean") and ("member(2)", "running", second) in listed())
            Path("go").touch()
            followed = follower.communicate(timeout=PATIENCE)[1]
        finally:
            follower.kill()
    assert f"attempt 2, job {second}" in followed and "==> done after" in followed

    ended(cluster)
    assert listed() == [
        ("member(0)", "done", first),
        ("member(1)", "failed", first),
        ("member(2)", "cut short", first),
        ("member(0)", "reused", second),
        ("member(1)", "failed", second),
        ("member(2)", "done", second),
    ]
    assert cli("logs", "--task", "member(1)").stdout.count("ValueError: hunter2 was refused") == 2
    titles = [line for line in cli("logs").stdout.splitlines() if line.startswith("==>")]
    assert titles == [f"==> job {first} <==", f"==> job {second} <=="]
    cli("report", "--html", "report.html")
    for report in (cli("report").stdout, Path("report.html").read_text()):
        assert "preempted" in report and "ValueError: [hidden] was refused" in report
        assert "hunter2" not in report


def test_the_commands_tell_what_a_killed_head_had_stored(slurm):
    cluster = slurm.start()
    client = Client(cluster)
    job = cluster.job_id
    wait(client.submit(divmod, 1, 0))
    hanging = client.submit(tasks.wait_for, "never")
    events = cluster._record.launch_folder(0) / task_log.EVENTS
    until(lambda: events.exists() and hanging.key in events.read_text())
    os.kill(client.run_on_scheduler(os.getpid), signal.SIGKILL)

    ended(cluster)
    assert listed() == [("divmod(1, 0)", "failed", job), ("wait_for('never')", "cut short", job)]
    assert f"cut short: job {job}" in cli("logs", "--task", hanging.key, "--follow").stderr
    report = cli("report").stdout
    assert "crash" in report and "1 cut short after" in report and "ZeroDivisionError" in report
    assert "ended:" in cli("status").stdout
