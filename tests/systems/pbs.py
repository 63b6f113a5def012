import re
import shutil
import subprocess

from systems import output


def is_available():
    """Grid Engine and Torque have a qstat too, but only PBS's server has a pbs_version."""
    if not shutil.which("qstat"):
        return False
    reply = subprocess.run(["timeout", "20", "qstat", "-B", "-f"], capture_output=True, text=True)
    return bool(re.search(r"^ +pbs_version = \d\d", reply.stdout, re.MULTILINE))


def qsub(script, *options):
    options = ["-f", "-j", "oe", "-o", "/dev/null", "-l", "walltime=600", *options]
    return output("qsub", *options, stdin=f"#!/bin/sh\n{script}\n")


def submit_plain(script, after=None):
    return qsub(script, *(["-W", f"depend=afterany:{after}"] if after else []))


def has_job(job_id):
    return job_id in output("qselect", "-s", "QHWTRS").split()


def cancel(job_id):
    output("qdel", job_id)


def submit_two_nodes(script):
    script = f"PATH=$PBS_O_PATH\n{script}"  # its login shell may have dropped PBS's commands
    return qsub(script, "-V", "-l", "select=2:ncpus=1:mem=2gb", "-l", "place=scatter")
