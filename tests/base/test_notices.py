import pytest
from support import python

#: A notice of the driver's, the progress of a wait, and a notice that the head sends.
SPEAK = """
    import time
    from pathlib import Path
    from mpicluster.base.notices import _heard
    from mpicluster import MPICluster
    with {call} as cluster:
        cluster.wait()  # before Dask is imported, which can take as long as the start
        client = cluster.get_client()
        Path("home/clusters/live/damaged.json").write_text("[")
        MPICluster.list()
        client.run_on_scheduler(
            lambda dask_scheduler: dask_scheduler.supervisor.reporter.announce("from the head")
        )
        while not _heard["report"]:
            time.sleep(0.05)
"""
TEXTS = ["skipped: ", "job ", "from the head"]


@pytest.mark.parametrize("set_up", ["pass", "logger.addHandler(logging.StreamHandler(sys.stdout))"])
def test_notices_go_to_stderr_unless_the_program_redirects_them(local, set_up):
    first = f"\n    import logging, sys; logger = logging.getLogger('mpicluster'); {set_up}"
    done = python(first + SPEAK.format(call=local.call()))
    if set_up == "pass":
        assert all(f"mpicluster: {text}" in done.stderr for text in TEXTS), done.stderr
    else:
        assert all(text in done.stdout for text in TEXTS)
        assert done.stdout.count("from the head") == 1
        assert done.stderr == ""


def test_a_level_set_before_the_import_silences_them():
    done = python("""
        import logging, pathlib
        logging.getLogger("mpicluster").setLevel(logging.ERROR)
        pathlib.Path("home/clusters/live").mkdir(parents=True)
        pathlib.Path("home/clusters/live/damaged.json").write_text("[")
        print(__import__("mpicluster").MPICluster.list())
    """)
    assert (done.stdout, done.stderr) == ("No clusters.\n", "")
