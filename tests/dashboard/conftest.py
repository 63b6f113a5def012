"""JupyterLab in Chromium, with Dask's sidebar and jupyter-server-proxy."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
import pytest
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import ActionChains
from support import until

PROGRESS = "return window.Bokeh?.documents[0]?.get_model_by_name('task_progress')?.title.text"
FRAME = "return document.querySelector('iframe[src*=individual-progress]')"
NOTEBOOK = "jupyterapp.shell.currentWidget"
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
OPTIONS = [
    *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"),
    *("--ServerApp.base_url=/user/me/", "--LabApp.extension_manager=readonly"),
    *("--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"),
]


class Lab:
    def __init__(self, browser, port, token):
        self.browser = browser
        nbformat.write(nbformat.v4.new_notebook(metadata={"kernelspec": KERNEL}), "my.ipynb")
        browser.set_window_size(1400, 1400)
        browser.get(f"http://localhost:{port}/user/me/lab/tree/my.ipynb?token={token}")
        self._wait_for_notebook()

    def _wait_for_notebook(self):
        until(lambda: self.script(f"return {NOTEBOOK}.sessionContext.isReady"))

    def script(self, code, *arguments):
        """Return None if it throws, as it does until the page has what it needs."""
        return self.browser.execute_script(f"try {{ {code} }} catch {{}}", *arguments)

    def _in_sight(self, selector, code, *arguments):
        """Run the code with `found`, the elements that a user could scroll to and see."""
        find = "[...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return self.script(f"const found = {find}; {code}", selector, *arguments)

    def text(self, selector):
        text = self._in_sight(selector, "return found.map(e => e.innerText).join(' ')")
        return " ".join(text.split())

    def values(self, selector):
        return self._in_sight(selector, "return found.map(e => e.value)")

    def shows(self, selector, words):
        until(lambda: words.lower() in self.text(selector).lower())

    def hides(self, selector, words=None):
        """Wait until the words, or else all such elements, are out of sight."""
        if words is None:
            until(lambda: not self.text(selector))
        else:
            until(lambda: words not in self.text(selector))

    def find(self, selector, words=""):
        """Return the last such element, once it can be used."""
        code = """
            const element = found.findLast(e => e.textContent.toLowerCase().includes(arguments[1]))
            element.scrollIntoView({block: "nearest"})
            return !element.disabled && element"""
        return until(lambda: self._in_sight(selector, code, words.lower()))

    def click(self, selector, words=""):
        code = """
            const element = found.findLast(e => e.textContent.toLowerCase().includes(arguments[1]))
            element.click()
            return !element.disabled"""
        until(lambda: self._in_sight(selector, code, words.lower()))

    def click_with_mouse(self, selector, words=""):
        """A live card may be drawn anew between finding an element and clicking it."""

        def has_clicked():
            with suppress(StaleElementReferenceException):
                self.find(selector, words).click()
                return True
            return False

        until(has_clicked)

    def double_click(self, element):
        """Slowly enough for the page to change between the two."""
        ActionChains(self.browser, duration=0).click(element).pause(0.3).click().perform()

    def fill(self, selector, index, text):
        code = "return !found[arguments[1]].disabled && found[arguments[1]]"
        field = until(lambda: self._in_sight(selector, code, index))
        field.send_keys("\ue009a\ue000", text)  # Ctrl+A

    def run(self, source=None):
        """Start the active cell, or the source in the last one. A new cell follows it."""
        self.script("jupyterapp.shell.activateById([...jupyterapp.shell.widgets('main')][0].id)")
        until(lambda: self.script(f"return {NOTEBOOK}.content.activeCell.id + 1"))
        if source:
            code = f"""
                const cells = {NOTEBOOK}.content
                cells.activeCellIndex = cells.widgets.length - 1
                cells.activeCell.model.sharedModel.setSource(arguments[0])"""
            self.script(code, source)
        self.script("jupyterapp.commands.execute('notebook:run-cell-and-insert-below')")

    def save(self):
        """Return the text of the notebook's file."""
        self.browser.execute_script(f"return {NOTEBOOK}.context.save()")
        return Path("my.ipynb").read_text()

    def reload(self):
        self.save()
        self.browser.refresh()
        self._wait_for_notebook()

    def end_kernel(self):
        self.browser.execute_script(f"return {NOTEBOOK}.sessionContext.shutdown()")

    def plot_title(self):
        """Opens the sidebar's Progress in a frame, and closes it again."""
        self.click(".dask-DashboardListing-item button", "progress")
        self.browser.switch_to.frame(until(lambda: self.script(FRAME)))
        title = until(lambda: "total" in (title := self.script(PROGRESS) or "") and title)
        self.browser.switch_to.default_content()
        self.script("jupyterapp.commands.execute('application:close')")
        return title


@pytest.fixture
def open_lab(browser, folder):
    names = "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR"
    env = os.environ | {name: str(folder / name) for name in (*names, "DASK_CONFIG")}
    servers = []
    # Its question about news would cover the card's buttons.
    settings = folder / "JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')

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


@pytest.fixture
def status_for_another_user():
    """Return a function that opens a link from another account, and gives the reply's status."""
    if os.geteuid() != 0:
        pytest.skip("only root can act as another user")

    def status(link):
        parts = urlsplit(link)
        request = f"GET {parts.path}?{parts.query} HTTP/1.1\r\nHost: {parts.netloc}\r\n\r\n"
        script = f"exec 3<>/dev/tcp/127.0.0.1/{parts.port}; cat >&3; head -n 1 <&3"
        reply = subprocess.check_output(
            ["bash", "-c", script], input=request, text=True, user="nobody", cwd="/"
        )
        return int(reply.split()[1])

    return status
