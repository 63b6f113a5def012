"""examples/ensemble, as its README tells it."""

import re
import shutil
import subprocess
from pathlib import Path

from support import PATIENCE, ROOT, cli, ended, fake_command, until
from systems import output

from mpicluster import MPICluster


def years(member):
    path = Path(member, "temperatures")
    return len(path.read_text().split()) if path.exists() else 0


def test_one_is_stopped_one_stops_itself_and_one_is_left_running(slurm, folder, monkeypatch):
    leave_out = shutil.ignore_patterns("temperatures")
    shutil.copytree(ROOT / "examples/ensemble", folder, dirs_exist_ok=True, ignore=leave_out)
    # Held, since on a loaded machine a member could finish before its second slot is submitted.
    fake_command(monkeypatch, "sbatch", 'exec $REAL --hold "$@"')
    subprocess.run(["./submit.sh"], check=True, timeout=PATIENCE)
    slots = {}
    for cluster in MPICluster.list():
        slots.setdefault(cluster.name, []).append(cluster)
    steady, runaway, drifting = (slots[f"ens-{name}"] for name in ("steady", "runaway", "drifting"))
    output("scontrol", "release", ",".join(c.job_id for c in (*steady, *runaway, *drifting)))

    first, second = map(ended, steady)
    assert (first.status, second.status) == (None, None)
    assert re.search(r"stopped by stop_workflow\(\).*as a dependent", second.reason)
    assert second.time_used is None
    assert years("steady") == 8

    until(lambda: years("runaway"))
    jobs = [cluster.job_id for cluster in runaway]
    assert cli("stop", "runaway/cluster.yaml").stdout.count("Stopped ens-runaway") == 2
    assert not any(map(slurm.has_job, jobs))
    assert [cluster.info().cause for cluster in runaway] == ["stopped", "stopped"]
    assert runaway[1].info().time_used is None

    so_far = years("drifting")
    until(lambda: years("drifting") > so_far)
    assert [slurm.state(cluster.job_id) for cluster in drifting] == ["RUNNING", "PENDING"]
    assert cli("stop", "ens-*").stdout.count("Stopped ens-drifting") == 2


def test_the_campaign_is_resumed_with_only_what_is_not_done_or_was_edited(slurm, folder):
    leave_out = shutil.ignore_patterns("campaign")
    shutil.copytree(ROOT / "examples/ensemble", folder, dirs_exist_ok=True, ignore=leave_out)
    flags = "--env=MODEL_SECONDS=0", "--walltime=5m"
    for is_first in (True, False):
        if not is_first:
            Path("campaign/7.nml").write_text("time_step = 30\n")
        cli("run", "--detach", *flags, "campaign.yaml", "campaign.py")
        (cluster,) = MPICluster.list()
        until(lambda cluster=cluster: cluster.info().tasks.done == 18)
        until(lambda: "18 done, 1 running, 1 failed" in cli("status", "campaign").stdout)
        cli("stop", "campaign")
    assert sorted(map(int, Path("campaign/finished").read_text().split())) == sorted(
        [*range(18), 7]
    )
    assert Path("campaign/7.out").read_text() == "time_step = 30\n"
    status = cli("status", "campaign").stdout
    assert "17 results of member are reused" in status
    assert "1 result of member is computed again: campaign/7.nml changed" in status
    assert set(Path("campaign/saved").read_text().split()) == {"hangs"}
