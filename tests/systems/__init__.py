"""What the contract suite needs to know of each batch system: one module each, with

    is_available()                   whether this host can submit to it
    submit_plain(script, after)      a job that is not ours, which starts once `after` has ended
                                     in any way; returns its id
    submit_two_nodes(script)         a job with one CPU on each of two nodes; returns its id
    has_job(job_id)                  whether the system's own command shows it as waiting or running
    cancel(job_id)                   as a user would

and optionally KEYWORDS, for every cluster, and environment(), with variables for every test.
"""

import subprocess
from importlib import import_module

from mpicluster import batch

NAMES = batch.names()


def get(name):
    return import_module(f"systems.{name}")


def output(*command, stdin=None):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return done.stdout.strip()
