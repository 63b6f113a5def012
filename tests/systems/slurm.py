import shutil

from systems import output


def is_available():
    return bool(shutil.which("sbatch")) and _has_controller()


def _has_controller():
    try:
        return "UP" in output("timeout", "5", "scontrol", "ping")
    except AssertionError:
        return False


def sbatch(script, *options):
    options = ["--parsable", "--mem=50M", "--time=10", "--output=/dev/null", *options]
    return output("sbatch", *options, stdin=f"#!/bin/sh\n{script}\n")


def submit_plain(script, after=None):
    return sbatch(script, *([f"--dependency=afterany:{after}"] if after else []))


def state(job_id):
    rows = output("squeue", "--noheader", "--states=all", "--format=%F %T").splitlines()
    return next((row.split()[1] for row in rows if row.split()[0] == job_id), None)


def has_job(job_id):
    return job_id in output("squeue", "--noheader", "--format=%F").split()


def cancel(job_id):
    output("scancel", job_id)


def submit_two_nodes(script):
    return sbatch(script, "--nodes=2", "--mem=2G")
