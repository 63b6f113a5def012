import re
import shutil

from systems import output


def is_available():
    return bool(shutil.which("bsub")) and _has_master()


def _has_master():
    try:
        return "My cluster name" in output("timeout", "5", "lsid")
    except AssertionError:
        return False


def submit_plain(script, after=None):
    options = ["-W", "10", "-o", "/dev/null", *(["-w", f"ended({after})"] if after else [])]
    return re.search(r"Job <(\d+)>", output("bsub", *options, stdin=f"#!/bin/sh\n{script}\n"))[1]


def has_job(job_id):
    return job_id in output("bjobs", "-noheader", "-o", "jobid").split()


def cancel(job_id):
    output("bkill", job_id)
