import shutil
import subprocess

from systems import output


def is_available():
    """Other programs are called flux too."""
    command = ["timeout", "20", "flux", "--root", "getattr", "size"]
    return (
        bool(shutil.which("flux")) and not subprocess.run(command, capture_output=True).returncode
    )


def flux(*arguments, stdin=None):
    return output("env", "FLUX_F58_FORCE_ASCII=1", "flux", "--root", *arguments, stdin=stdin)


def submit(script, *options):
    return flux("submit", "--time-limit=10m", "--output=/dev/null", *options, "sh", "-c", script)


def submit_plain(script, after=None):
    return submit(script, *([f"--dependency=afterany:{after}"] if after else []))


def has_job(job_id):
    return job_id in flux("jobs", "--no-header", "--count=0", "--format={id.f58}").split()


def cancel(job_id):
    flux("cancel", job_id)


def submit_two_nodes(script):
    options = ["--nodes=2", "--nslots=2", "--time-limit=10m", "--output=/dev/null"]
    return flux("batch", *options, stdin=f"#!/bin/sh\n{script}\n")
