import shutil

from systems import output


def is_available():
    # PBS has a qsub and a qstat too, but no qconf, and no XML.
    return bool(shutil.which("qconf")) and _has_master()


def _has_master():
    try:
        return "<job_info" in output("timeout", "5", "qstat", "-xml")
    except AssertionError:
        return False


def qsub(script, *options):
    options = ["-terse", "-S", "/bin/bash", "-o", "/dev/null", "-j", "y", "-cwd", *options]
    return output("qsub", "-l", "h_rt=600", *options, stdin=f"{script}\n").partition(".")[0]


def submit_plain(script, after=None):
    return qsub(script, *(["-hold_jid", after] if after else []))


def state(job_id):
    rows = [row.split() for row in output("qstat").splitlines()]
    return next((row[4] for row in rows if row[0] == job_id), None)


def has_job(job_id):
    return state(job_id) is not None


def cancel(job_id):
    try:
        output("qdel", job_id)
    except AssertionError:
        if has_job(job_id):
            raise


def submit_two_nodes(script):
    return qsub(script, "-V", "-pe", "mpi", "2")
