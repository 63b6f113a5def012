import pytest
from click.testing import CliRunner

from benchmarks.stored_clusters import StoredCluster
from mpicluster.cli import main


@pytest.fixture
def command():
    """Runs a command in this process, and checks its exit status."""

    def run(*words, status=0):
        done = CliRunner().invoke(main, words, catch_exceptions=False, color=True)
        assert done.exit_code == status, done.output
        return done

    return run


@pytest.fixture
def store(no_site):
    """Stores a cluster of one job, which has ended, with these events."""

    def make(*events, **keywords):
        cluster = StoredCluster(**keywords)
        cluster.add_job(0, start=90, seconds=3600)
        cluster.add_events(events)
        cluster.store_head()
        return cluster

    return make
