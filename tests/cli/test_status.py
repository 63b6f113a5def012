"""What `mpicluster status` says the next morning."""

import json

from benchmarks.stored_clusters import SUBMITTED, StoredCluster


def test_it_says_from_where_it_was_started_and_when_it_ended(store, command, folder):
    store()
    lines = command("status").stdout.splitlines()
    assert f"from:        login1:{folder}" in lines
    assert "ended:       2026-03-09 19:21:30" in lines


def test_a_cluster_that_never_started_has_an_end_too(in_memory):
    cluster = in_memory.cluster()
    assert cluster.info().end_time is None
    cluster.close()
    assert cluster.info().end_time is not None


def test_notices_carry_their_time_if_it_is_known(store, command):
    cluster = store()
    cluster.head.notices = [(1, "of an earlier release"), (2, "retrying")]
    cluster.head.notice_times = {2: SUBMITTED + 600}
    cluster.store_head()
    assert command("status").stdout.splitlines()[-2:] == [
        "notice:      of an earlier release",
        "notice:      [2026-03-09 18:30] retrying",
    ]
    info = json.loads(command("status", "--json").stdout)
    assert info["notices"] == ["of an earlier release", "retrying"]


def test_a_killed_head_is_not_charged_for_its_continuations_time(no_site, command):
    cluster = StoredCluster(resubmit=1)
    (cluster.add_job(0, start=0, seconds=0).folder / "exit").unlink()
    cluster.add_job(1, head=1, start=3600, seconds=7200)
    cluster.head.time = SUBMITTED + 3600 + 7200
    cluster.store_head()
    assert json.loads(command("status", "--json").stdout)["usage"]["node_hours"] == 3
