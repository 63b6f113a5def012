"""The dashboard is one click away for its owner, and closed to everyone else."""

import asyncio
import json
import re
import socket
import ssl
import stat
import sys
from contextlib import closing
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import dask
import psutil
import pytest
import tasks
from bokeh.util.token import generate_jwt_token, get_token_payload
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st
from support import cli, ended, until
from tornado.httpclient import HTTPRequest
from tornado.websocket import websocket_connect

from mpicluster import MPICluster, dashboard
from mpicluster.dashboard import peers, relay
from mpicluster.dashboard.access import Access
from mpicluster.net import control, keys

PATHS = ["/", "/status", "/health", "/metrics", "/sitemap.json", "/info/main/logs.html"]
PATHS += ["/json/identity.json", "/statics/css/base.css", "/no-such-page", control.ROUTE]
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "MDEyMzQ1Njc4OWFiY2RlZg==",
}
PROGRESS_TITLE = """
    const document = window.Bokeh?.documents[0];
    return document?.get_model_by_name("task_progress")?.title.text ?? "";
"""
STATUSES_OF_STATICS = """
    const loaded = performance.getEntriesByType("resource");
    return loaded.filter(each => each.name.includes("/statics/")).map(each => each.responseStatus);
"""


def get(connection, path, headers=None, method="GET"):
    with closing(connection):
        connection.request(method, path, headers=headers or {})
        reply = connection.getresponse()
        reply.text = reply.read().decode(errors="replace")
        return reply


def visit(link, path=None, **keywords):
    parts = urlsplit(link)
    connection = HTTPConnection(parts.hostname, parts.port, timeout=120)
    return get(connection, path or f"{parts.path}?{parts.query}", **keywords)


def first_message(port, folder, session):
    """On a plot's websocket, opened as through a proxy. None if it is closed instead."""

    async def read():
        headers = {"Host": "inner.example", "Origin": "https://hub.example"}
        request = HTTPRequest(
            f"ws://127.0.0.1:{port}/{folder}/individual-progress/ws", headers=headers
        )
        with closing(await websocket_connect(request, subprotocols=["bokeh", session])) as plot:
            return await plot.read_message()

    return asyncio.run(read())


def relays(cluster):
    command = ["mpicluster.dashboard", str(cluster._record.folder)]
    return [
        p for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [])[2:4] == command
    ]


def is_in_use(port):
    """A killed process looks dead a moment before its last thread lets go of its sockets."""
    return any(c.laddr.port == port and c.status == "LISTEN" for c in psutil.net_connections())


def has_bokeh(client):
    return client.run_on_scheduler(lambda: "bokeh" in sys.modules)


def listening(client):
    """Every TCP listener of the cluster's ranks and workers."""

    def own():
        worker = psutil.Process()
        connections = worker.net_connections() + worker.parent().parent().net_connections()
        return [tuple(c.laddr) for c in connections if c.status == psutil.CONN_LISTEN]

    return {tuple(address) for found in client.run(own).values() for address in found}


def await_plots(browser):
    until(lambda: browser.title == "Dask: Status")  # a script fails if its page is left meanwhile
    until(lambda: "Progress" in browser.execute_script(PROGRESS_TITLE))


def test_a_click_on_the_card_opens_live_plots(slurm, browser):
    cluster = slurm.start(name="<i>era5</i>")
    client = Client(cluster)
    Path("card.html").write_text(f"<meta charset=utf-8>{cluster._repr_html_()}", "utf-8")
    browser.get(Path("card.html").absolute().as_uri())
    text = " ".join(browser.find_element("class name", "mpicluster").text.split())
    assert text.startswith(f"<i>era5</i> Running slurm job {cluster.job_id}")
    assert "Workers 1 of 1 joined" in text
    browser.find_element("link text", "Dashboard").click()
    browser.switch_to.window(until(lambda: browser.window_handles[1:])[0])
    await_plots(browser)
    assert browser.current_url == dashboard.link(cluster._record, owner_only=True)
    futures = client.map(abs, range(7))
    until(lambda: f"in-memory: {len(futures)}" in browser.execute_script(PROGRESS_TITLE))


def test_a_deep_link_leads_to_the_plots_and_leaves_no_cookie(local, browser):
    cluster = local.start()
    cluster.wait()
    browser.execute_cdp_cmd("Network.enable", {})
    browser.execute_cdp_cmd("Network.setBlockedURLs", {"urls": ["https://*"]})  # Dask's CDN
    base = f"http://{urlsplit(cluster.dashboard_link).netloc}"
    browser.get(f"{base}/info/main/logs.html?token={Access(cluster._record).token}")
    assert "Register worker" in browser.page_source
    assert set(until(lambda: browser.execute_script(STATUSES_OF_STATICS))) == {200}
    browser.get(browser.current_url.replace("logs.html", "workers.html").partition("?")[0])
    browser.find_element("link text", "Bokeh").click()
    await_plots(browser)
    assert browser.get_cookies() == []
    browser.get(f"{base}/status")
    assert "needs its token" in browser.page_source


def test_the_relay_starts_for_a_link_and_ends_with_the_cluster(local):
    cluster = local.start()
    client = Client(cluster)
    assert not relays(cluster)
    assert cluster.dashboard_link in client._repr_html_()
    assert not has_bokeh(client)
    assert visit(cluster.dashboard_link).status == 200
    cluster.close()
    assert cluster.dashboard_link is None
    until(lambda: not relays(cluster))
    assert (cluster._record.folder / dashboard.LOG).read_text() == ""


def test_every_listener_refuses_whoever_lacks_the_keys(slurm):
    cluster = slurm.start(nworkers=2)
    client = Client(cluster)
    cluster.wait()
    stranger = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    stranger.check_hostname, stranger.verify_mode = False, ssl.CERT_NONE
    listeners, endpoints = listening(client), cluster._record.head().endpoints
    assert len(listeners) == 2 * len(endpoints) + 4  # Dask's and HTTP; two Nannies and workers
    for host, port in listeners:
        for connection in (
            HTTPConnection(host, port, timeout=60),
            HTTPSConnection(host, port, timeout=60, context=stranger),
        ):
            with pytest.raises((ConnectionError, ssl.SSLError, HTTPException)):
                get(connection, f"/health?token={Access(cluster._record).token}")


def doors_of(cluster):
    """For the relay and each of the head's addresses, a function that connects to it."""
    context = keys.context(cluster._record, server=False)
    to_relay = partial(HTTPConnection, urlsplit(cluster.dashboard_link).netloc)
    return to_relay, *(
        partial(HTTPSConnection, endpoint.host, endpoint.http_port, context=context)
        for endpoint in cluster._record.head().endpoints
    )


def test_every_page_needs_the_token(slurm):
    cluster = slurm.start()
    client, access = Client(cluster), Access(cluster._record)
    wrong = {"Cookie": "token=é", "Authorization": "token "}
    for door in doors_of(cluster):
        assert {get(door(), path).status for path in PATHS} == {403}
        assert get(door(), f"/status?token={access.token[:-1]}&token=", wrong).status == 403
        assert get(door(), f"/{access.folder[:-1]}/health").status == 403
        for path in ("/status/ws", "/eventstream"):
            assert get(door(), path, UPGRADE).status == 403
    assert not has_bokeh(client)
    for door in doors_of(cluster):
        assert get(door(), f"/health?token={access.token}").text == "ok"
        assert get(door(), f"/eventstream?token={access.token}", UPGRADE).status == 101


def test_a_link_that_is_left_in_a_notebook_cannot_stop_or_scale_the_cluster(local):
    cluster = local.start()
    cluster.wait()
    access, doors = Access(cluster._record), doors_of(cluster)
    viewer = {"Authorization": f"token {access.token}"}
    for door in doors:
        assert get(door(), control.ROUTE, viewer, "POST").status == 403
    assert get(doors[0](), f"/{access.folder}{control.ROUTE}", method="POST").status == 403


def test_the_next_request_on_a_connection_needs_the_token_too(local):
    """A proxy may send another user's request down a connection that has been let in."""
    cluster = local.start()
    cluster.wait()
    token = Access(cluster._record).token
    with closing(doors_of(cluster)[0]()) as kept:
        for path, status in ((f"/health?token={token}", 200), ("/health", 403)):
            kept.request("GET", path)
            with kept.getresponse() as reply:
                assert (reply.status, bool(reply.read())) == (status, True)


def test_other_users_cannot_find_the_token(local):
    cluster = local.start()
    cluster.wait()
    record, token = cluster._record, Access(cluster._record).token
    assert visit(cluster.dashboard_link).status == 200
    assert visit(cluster.dashboard_link, f"/status?token={token[:-1]}").status == 403
    (process,) = relays(cluster)
    addresses = {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    assert addresses == {"127.0.0.1"}
    assert token not in str(process.cmdline()) + str(process.environ())
    for path in (record.folder, *record.folder.iterdir()):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO), path
    cluster.close()
    assert token[:-1] not in cluster.logs()


def test_the_commands_link_outlives_it_and_follows_dasks_setting(local, monkeypatch):
    cluster = local.start(tls=False)
    link, *_, ssh = cli("dashboard").stdout.splitlines()
    port, access = urlsplit(link).port, Access(cluster._record)
    page = f"{access.folder}/status?token={access.token}"
    assert re.fullmatch(rf"  ssh -N -L {port}:127\.0\.0\.1:{port} \S+@\S+", ssh)
    assert link == cluster.dashboard_link == f"http://127.0.0.1:{port}/{page}"
    assert json.loads(visit(link, f"/json/identity.json?token={access.token}").text)["id"]

    monkeypatch.setenv("DASK_DISTRIBUTED__DASHBOARD__LINK", "{HUB}proxy/{port}/status")
    monkeypatch.setenv("HUB", "/user/me/")
    printed = cli("dashboard").stdout
    assert printed.startswith(f"/user/me/proxy/{port}/{page}\n")
    assert link in printed


def test_the_plots_work_behind_a_proxy(local):
    cluster = local.start()
    cluster.wait()
    link, access = cluster.dashboard_link, Access(cluster._record)
    port, folder, token = urlsplit(link).port, access.folder, access.token
    proxied = {"Host": "hub.example", "Accept": "text/html", "Authorization": "token jupyter"}
    for path, location in [
        (f"/info/main?a=1&token={token}", f"./../{folder}/info/main?a=1&token={token}"),
        (f"/{folder}", f"./{folder}/status"),
        (f"/{folder}/", "./status"),
    ]:
        entered = visit(link, path, headers=proxied)
        assert (entered.status, entered.headers["Location"]) == (302, location)
    proxied["Cookie"] = 'jupyter="a b"'
    page = visit(link, f"/{folder}/individual-progress", headers=proxied).text
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert sources
    assert not [source for source in sources if source.startswith("/") or "hub.example" in source]

    session = re.search(r'"token":"([^"]+)"', page)[1]
    assert '"ACK"' in first_message(port, folder, session)
    assert not first_message(port, folder, generate_jwt_token("made-up-by-a-foreign-page"))
    assert not re.search(f"{folder}|jupyter", str(get_token_payload(session)))


def test_a_killed_relay_comes_back_on_its_port_so_that_a_tunnel_still_fits(local):
    cluster = local.start()
    cluster.wait()
    link = cluster.dashboard_link
    (process,) = relays(cluster)
    process.kill()
    until(lambda: not dashboard.identity(process.pid) and not is_in_use(urlsplit(link).port))
    assert cluster.dashboard_link == link
    assert visit(link, f"/health?token={Access(cluster._record).token}").text == "ok"


def test_a_cancelled_cluster_has_no_relay_and_the_command_says_why(local):
    cluster = local.start()
    cli("dashboard")
    local.cancel(cluster.job_id)
    until(lambda: not relays(cluster))
    ended(cluster)
    assert "cancelled" in cli("dashboard", status=1).stderr


def test_a_link_that_is_made_in_a_notebook_opens_only_for_its_owner(
    local, monkeypatch, status_for_another_user
):
    cluster = local.start()
    cluster.wait()
    anyones = urljoin(cluster.dashboard_link, "health")
    monkeypatch.setenv("JPY_PARENT_PID", "1")
    link = cluster.dashboard_link
    query = urlsplit(link).query
    for owners in (urljoin(link, "health"), urljoin(link, f"/health?{query}")):
        assert visit(owners).status == 200
        assert status_for_another_user(owners) == 403
    assert status_for_another_user(anyones) == 200

    assert visit(link, headers={"Host": f"other.example:{urlsplit(link).port}"}).status == 403
    entered = visit(link, f"/status?{query}", headers={"Accept": "text/html"})
    assert urljoin(urljoin(link, "/status"), entered.headers["Location"]) == link


@pytest.mark.parametrize("table", [peers.TCP_TABLE, Path("absent")], ids=["Linux", "elsewhere"])
def test_only_a_connection_that_is_open_counts_as_our_own(table, monkeypatch):
    monkeypatch.setattr(peers, "TCP_TABLE", table)
    with socket.create_server((dashboard.HOST, 0)) as listener:
        with socket.create_connection(listener.getsockname()) as connection:
            ends = connection.getsockname(), listener.getsockname()
            assert peers.is_own_account(*ends)
        assert not peers.is_own_account(*ends)


def test_a_head_without_bokeh_says_so_and_goes_on(local):
    Path("broken").mkdir()
    Path("broken/bokeh.py").write_text("raise ImportError('bokeh is broken')")
    cluster = local.start(env={"PYTHONPATH": Path("broken").absolute()})
    assert "bokeh is broken" in cli("dashboard", status=1).stderr
    assert Client(cluster).submit(tasks.host).result()


@pytest.fixture
def headless(folder):
    """A record with keys, and no job."""
    record = MPICluster.local(submit=False, workdir="w")._record
    record.folder.mkdir(parents=True)
    keys.create(record.folder)
    return record


def test_a_relay_says_when_the_head_is_gone_and_ends_though_no_file_tells_of_it(local):
    parent = local.submit_plain("sleep 600")
    cluster = local.start(after=parent)
    record = cluster._record
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        endpoint = {"interface": "lo", "host": "127.0.0.1", "http_port": silent.getsockname()[1]}
        endpoint["address"] = "tls://127.0.0.1:1"
        (record.folder / "head.json").write_text(json.dumps({"endpoints": [endpoint], "beat": 1}))
        reply = visit(cluster.dashboard_link)
    assert (reply.status, "cannot be reached" in reply.text) == (502, True)
    job_id = cluster.job_id
    cluster._watcher.stop()  # so that no verdict is written
    local.cancel(job_id)
    until(lambda: not relays(cluster))
    assert not record.launches()[0].verdict()


@pytest.mark.parametrize(
    ("template", "link"),
    [
        (None, "http://127.0.0.1:8000/F/status?token=T"),
        ("https://hub/{WHO}/{port}/status?a=1#top", "https://hub/me/8000/F/status?a=1&token=T#top"),
        ("/proxy/{host}:{port}", "/proxy/127.0.0.1:8000/F/status?token=T"),
        ("/proxy/{port}/info/main/logs.html", "/proxy/8000/F/info/main/logs.html?token=T"),
        ("https://{port}.hub/me/graph", "https://8000.hub/me/F/graph?token=T"),
    ],
)
def test_the_link_follows_dasks_template(headless, monkeypatch, template, link):
    monkeypatch.setenv("WHO", "me")
    with dask.config.set({"distributed.dashboard.link": template}):
        made = dashboard.configured_address(headless, 8000)
    assert made.replace(Access(headless).token, "T").replace(Access(headless).folder, "F") == link


@pytest.mark.parametrize("template", ["{NO_SUCH_VARIABLE}/{port}", "{port", "{}"])
def test_a_template_that_cannot_be_filled_gives_a_warning_and_the_plain_link(headless, template):
    with (
        dask.config.set({"distributed.dashboard.link": template}),
        pytest.warns(UserWarning, match="distributed.dashboard.link"),
    ):
        assert dashboard.configured_address(headless, 8000).startswith("http://127.0.0.1:8000/")


@given(st.binary(max_size=30), st.binary(max_size=30), st.binary(max_size=30))
def test_no_request_without_the_token_is_let_in_or_upsets_the_relay(headless, query, cookie, more):
    access = Access(headless)
    form = b"GET /?token=%s HTTP/1.1\r\nHost: h\r\nCookie: token=%s\r\n%s\r\n\r\n"
    for greeting in (form % (query, cookie, more), more):
        request = relay.parse(greeting)
        assert request is None or not access.admits(request)
    assert access.admits(relay.parse(form % (access.token.encode(), b"b", b"A: b")))
