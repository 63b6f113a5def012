"""JupyterLab in Chromium, with Dask's sidebar and jupyter-server-proxy. One session has it all,
since each takes long to start."""

import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import nbformat
import pytest
from support import ended, onlooker, until

from mpicluster import MPICluster

PROGRESS = "return window.Bokeh?.documents[0]?.get_model_by_name('task_progress')?.title.text"
FRAME = "return document.querySelector('iframe[src*=individual-progress]')"
LINK = "return document.querySelector('.dask-URLInput input').value"
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
OPTIONS = [
    *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"),
    *("--ServerApp.base_url=/user/me/", "--LabApp.extension_manager=readonly"),
    *("--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"),
]


class Lab:
    def __init__(self, browser, port, token):
        self.browser, self.base = browser, f"http://localhost:{port}/user/me/"
        nbformat.write(nbformat.v4.new_notebook(metadata={"kernelspec": KERNEL}), "my.ipynb")
        browser.set_window_size(1400, 1000)
        browser.get(f"{self.base}lab/tree/my.ipynb?token={token}")
        until(lambda: self.script("return jupyterapp.shell.currentWidget.sessionContext.isReady"))

    def script(self, code, *arguments):
        return self.browser.execute_script(f"try {{ {code} }} catch {{}}", *arguments)

    def text(self, selector):
        code = "return [...document.querySelectorAll(arguments[0])].map(e => e.innerText).join()"
        return " ".join(self.script(code, selector).split())

    def shows(self, selector, words):
        until(lambda: words.lower() in self.text(selector).lower())

    def click(self, selector, words=""):
        code = """
            const found = [...document.querySelectorAll(arguments[0])].filter(e => e.offsetParent)
            found.findLast(e => e.textContent.toLowerCase().includes(arguments[1])).click()
            return true"""
        until(lambda: self.script(code, selector, words.lower()))

    def fill(self, selector, index, text):
        field = until(lambda: self.browser.find_elements("css selector", selector))[index]
        field.send_keys("\ue009a\ue000", text)  # Ctrl+A

    def command(self, name):
        self.script("jupyterapp.commands.execute(arguments[0])", name)

    def run(self, source=None):
        """In the notebook's last cell, which is then followed by a new one."""
        self.script("jupyterapp.shell.activateById([...jupyterapp.shell.widgets('main')][0].id)")
        until(lambda: self.script("return jupyterapp.shell.currentWidget.content.activeCell.id+1"))
        cell = "jupyterapp.shell.currentWidget.content.activeCell"
        if source:
            self.script(f"{cell}.model.sharedModel.setSource(arguments[0])", source)
        self.command("notebook:run-cell-and-insert-below")

    def plot_title(self):
        """Opens the sidebar's Progress in a frame, and closes it again."""
        self.click(".dask-DashboardListing-item button", "progress")
        self.browser.switch_to.frame(until(lambda: self.script(FRAME)))
        title = until(lambda: "total" in (title := self.script(PROGRESS) or "") and title)
        self.browser.switch_to.default_content()
        self.command("application:close")
        return title


@pytest.fixture
def open_lab(browser, folder):
    names = "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR"
    env = os.environ | {name: str(folder / name) for name in (*names, "DASK_CONFIG")}
    servers = []

    def start(**keywords):
        factory = {"module": "mpicluster.labextension", "class": "Cluster", "kwargs": keywords}
        Path("DASK_CONFIG").mkdir()
        Path("DASK_CONFIG/lab.yaml").write_text(json.dumps({"labextension": {"factory": factory}}))
        servers.append(subprocess.Popen([sys.executable, "-m", "jupyterlab", *OPTIONS], env=env))
        until(lambda: list(folder.glob("JUPYTER_RUN*/jpserver*.html")))  # written after the other
        told = json.loads(next(folder.glob("JUPYTER_RUN*/jpserver*.json")).read_text())
        return Lab(browser, told["port"], told["token"])

    yield start
    for server in servers:
        server.terminate()
        server.wait()


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_sidebar_and_the_card_drive_a_cluster_and_show_its_plots(slurm, open_lab):
    parent = slurm.submit_plain("until [ -e go ]; do sleep 0.2; done")
    lab = open_lab(
        system="slurm",
        head="here",
        processes=2,
        after=parent,
        **slurm.keywords | {"cpus_per_task": 2},
    )
    entry = ".dask-ClusterListingItem"
    lab.browser.find_element("css selector", "[data-id=dask-dashboard-launcher]").click()
    lab.click(".dask-DaskClusterManager .jp-ToolbarButtonComponent", "new")
    lab.shows(entry, "Address: queued")
    cluster = onlooker()

    Path("go").touch()
    lab.shows(entry, "Number of Workers: 2")
    lab.shows(entry, "tls://")
    lab.click(".dask-ClusterListingItem-code")
    lab.shows(".jp-Cell", 'Client("tls://')
    lab.run()
    lab.run("futures = client.map(abs, range(7)); print('sum', sum(client.gather(futures)))")
    lab.shows(".jp-OutputArea", "sum 21")
    lab.click(f"{entry}-title")
    assert "total: 7" in lab.plot_title()

    # The kernel's own link is at 127.0.0.1, so its frame is of another site than the page.
    lab.click("[title='Auto-detect dashboard URL']")
    until(lambda: "//127.0.0.1" in lab.script(LINK))
    assert "total: 7" in lab.plot_title()
    lab.fill(".dask-URLInput input", 0, "nothing\n")
    until(lambda: not lab.text(".dask-DashboardListing-item"))
    lab.fill(".dask-URLInput input", 0, f"{cluster.dashboard_link}\n")
    assert "total: 7" in lab.plot_title()
    with pytest.raises(HTTPError, match="403"):
        urlopen("/".join(cluster.dashboard_link.split("/")[:3]) + "/individual-plots.json")

    def size():
        return cluster.info().pools[0].minimum, cluster.info().pools[0].maximum

    lab.click(f"{entry}-scale")
    lab.fill(".jp-Dialog input[type=number]", 0, "3")
    lab.click(".jp-Dialog button", "scale")
    until(lambda: size() == (2, 2))
    lab.shows(entry, "Number of Workers: 4")
    lab.click(f"{entry}-scale")
    lab.click(".jp-Dialog input[type=checkbox]")
    lab.fill(".jp-Dialog input[type=number]", 1, "0")
    lab.click(".jp-Dialog button", "scale")
    until(lambda: size() == (0, 2))
    lab.shows(entry, "Maximum Workers: 4")

    lab.run("from mpicluster import MPICluster; cluster = MPICluster.load(); cluster")
    lab.shows(".mc-card", "adapts from 0 to 2")
    lab.fill(".widget-text input", 0, "1\t")
    lab.click(".jupyter-button", "scale")
    until(lambda: size() == (1, 1))
    until(lambda: "adapts" not in lab.text(".mc-card"))
    lab.click(".jupyter-button", "close")
    lab.click(".jupyter-button", "really close")
    lab.shows(".mc-card", "was stopped by close()")
    until(lambda: not lab.text(".jupyter-button"))
    lab.shows(entry, "Address: closed")

    lab.click(".dask-DaskClusterManager .jp-ToolbarButtonComponent", "new")
    lab.shows(entry, "Cluster 2")
    second = MPICluster.list()[-1]
    lab.click(f"{entry}-stop")
    until(lambda: "Cluster 2" not in lab.text(entry))
    assert ended(second).cause == "stopped"
