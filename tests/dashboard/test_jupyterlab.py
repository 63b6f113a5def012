"""The sidebar and the card, as a user meets them in JupyterLab.

The browser and JupyterLab take long to start, so one test takes all the steps, in their order.
"""

import re
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from selenium.webdriver.support.select import Select
from support import ended, onlooker, until

from mpicluster import MPICluster
from mpicluster.dashboard.access import Access

ENTRY = ".dask-ClusterListingItem"
NEW = ".dask-DaskClusterManager .jp-ToolbarButtonComponent"
LINK_BOX = ".dask-URLInput input"
CARD = ".mc-card"
BUTTON = ".mc-controls button"
FIELD = ".mc-controls input"
PICTURE = "does not follow the cluster"


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_sidebar_and_the_card(slurm, open_lab, status_for_another_user):
    parent = slurm.submit_plain("until [ -e go ]; do sleep 0.2; done")
    keywords = slurm.keywords | {"cpus_per_task": 2, "processes": 2}
    lab = open_lab(system="slurm", head="here", after=parent, **keywords)

    cluster = the_sidebar_starts_a_cluster_and_connects_a_cell(lab)
    the_sidebar_shows_plots_by_each_kind_of_link(lab, cluster)
    the_sidebar_tells_of_a_refused_scale_until_a_good_one(lab, cluster)
    the_sidebar_adapts(lab, cluster)

    the_card_names_every_failed_task_and_says_why_jobs_are_kept(lab)
    a_saved_notebook_opens_nothing_for_others(lab, cluster, status_for_another_user)
    one_click_opens_the_dashboard(lab)
    the_card_follows_after_a_reload(lab, cluster)
    a_refused_scale_shows_once_until_a_good_one(lab, cluster)
    an_open_section_stays_open_and_the_fields_follow(lab)
    a_double_click_on_close_only_asks(lab, cluster)
    the_controls_say_that_they_wait_for_a_cell(lab, cluster)
    the_card_closes_its_cluster(lab)

    the_fields_follow_the_chosen_pool(lab, slurm)
    without_its_kernel_the_card_is_a_picture(lab)
    the_sidebar_shuts_a_cluster_down(lab)


def size(cluster):
    (pool,) = cluster.info().pools
    return pool.minimum, pool.maximum


def sidebar_shows(lab, words):
    def has_them():
        lab.click("[title='Refresh Cluster List']")  # by itself, it takes five seconds
        return words in lab.text(ENTRY)

    until(has_them)


def scale_in_sidebar(lab, workers):
    lab.click(f"{ENTRY}-scale")
    lab.fill(".jp-Dialog input[type=number]", 0, workers)
    lab.click(".jp-Dialog button", "scale")


def scale_on_card(lab, nodes):
    lab.fill(FIELD, 0, nodes)
    lab.click_with_mouse(BUTTON, "Scale")


def the_sidebar_starts_a_cluster_and_connects_a_cell(lab):
    lab.click_with_mouse("[data-id=dask-dashboard-launcher]")
    lab.click(NEW, "new")
    sidebar_shows(lab, "Address: queued")
    Path("go").touch()
    sidebar_shows(lab, "Number of Workers: 2")
    sidebar_shows(lab, "tls://")
    lab.click(f"{ENTRY}-code")
    lab.shows(".jp-Cell", 'Client("tls://')
    lab.run()
    lab.run("futures = client.map(abs, range(7)); print('sum', sum(client.gather(futures)))")
    lab.shows(".jp-OutputArea", "sum 21")
    return onlooker()


def the_sidebar_shows_plots_by_each_kind_of_link(lab, cluster):
    lab.click(f"{ENTRY}-title")
    assert "total: 7" in lab.plot_title()

    # The kernel's own link is at 127.0.0.1, so its frame is of another site than the page.
    lab.click("[title='Auto-detect dashboard URL']")
    until(lambda: "//127.0.0.1" in lab.values(LINK_BOX)[0])
    assert "total: 7" in lab.plot_title()

    lab.fill(LINK_BOX, 0, "nothing\n")
    lab.hides(".dask-DashboardListing-item")
    lab.fill(LINK_BOX, 0, f"{cluster.dashboard_link}\n")
    assert "total: 7" in lab.plot_title()
    with pytest.raises(HTTPError, match="403"):
        urlopen("/".join(cluster.dashboard_link.split("/")[:3]) + "/individual-plots.json")


def the_sidebar_tells_of_a_refused_scale_until_a_good_one(lab, cluster):
    scale_in_sidebar(lab, "198")
    sidebar_shows(lab, "not scaled. The cluster cannot have the 99 nodes that you asked for")
    assert "above the limit of queue compute" in lab.text(ENTRY)
    scale_in_sidebar(lab, "3")
    sidebar_shows(lab, "Number of Workers: 4")
    assert "not scaled" not in lab.text(ENTRY)
    assert size(cluster) == (2, 2)


def the_sidebar_adapts(lab, cluster):
    lab.click(f"{ENTRY}-scale")
    lab.click(".jp-Dialog input[type=checkbox]")
    lab.fill(".jp-Dialog input[type=number]", 1, "0")
    lab.click(".jp-Dialog button", "scale")
    until(lambda: size(cluster) == (0, 2))
    sidebar_shows(lab, "Maximum Workers: 4")


def the_card_names_every_failed_task_and_says_why_jobs_are_kept(lab):
    lab.run("def member(k): raise ValueError('<b>')\nfailed = client.map(member, range(7))")
    lab.run("from mpicluster import MPICluster; cluster = MPICluster.load(); cluster")
    for number in range(7):
        lab.shows(CARD, f"member({number}): ValueError: <b>")
    assert "it holds the head" in lab.text(CARD)
    assert "adapts from 0 to 2" in lab.text(CARD)


def a_saved_notebook_opens_nothing_for_others(lab, cluster, status_for_another_user):
    lab.run("print(cluster.dashboard_link)\n!mpicluster dashboard")
    lab.shows(".jp-OutputArea", "ssh -N")
    saved = lab.save()
    assert "mc-card" in saved
    assert Access(cluster._record).folder not in saved
    (link,) = set(re.findall(r"http://127[\w.:/]+\?token=\w+", saved))
    assert status_for_another_user(link) == 403


def one_click_opens_the_dashboard(lab):
    browser = lab.browser
    notebook = browser.current_window_handle
    lab.click_with_mouse(f"{CARD} a", "Dashboard")
    browser.switch_to.window(until(lambda: browser.window_handles[1:])[0])
    until(lambda: browser.title == "Dask: Status")
    browser.close()
    browser.switch_to.window(notebook)


def the_card_follows_after_a_reload(lab, cluster):
    lab.reload()
    scale_on_card(lab, "1")
    until(lambda: size(cluster) == (1, 1))
    lab.hides(CARD, "adapts")
    assert lab.text(".mc-state") == "Running"
    assert PICTURE not in lab.text(CARD)


def a_refused_scale_shows_once_until_a_good_one(lab, cluster):
    scale_on_card(lab, "-3")
    lab.shows(CARD, "at least 0, not '-3'")
    assert size(cluster) == (1, 1)

    scale_on_card(lab, "99")
    lab.shows(CARD, "cannot have the 99 nodes that you asked for")
    assert lab.text(CARD).count("above the limit") == 1

    scale_on_card(lab, "1")
    lab.hides(CARD, "above the limit")


def an_open_section_stays_open_and_the_fields_follow(lab):
    lab.click_with_mouse(f"{CARD} .jupyter-widget-Collapse-header", "workdir and logs")
    lab.shows(CARD, "Workdir:")
    lab.run("cluster.scale(2)")
    until(lambda: lab.values(FIELD)[0] == "2")
    lab.shows(CARD, "you asked for 2 nodes")
    assert "Workdir:" in lab.text(CARD)


def a_double_click_on_close_only_asks(lab, cluster):
    lab.shows(CARD, "4 of 4 joined")  # until then its rows change, which moves the buttons
    lab.double_click(lab.find(BUTTON, "Close"))
    lab.shows(BUTTON, "Really close")
    lab.click_with_mouse(BUTTON, "Keep it")
    lab.hides(BUTTON, "Really close")
    assert cluster.info().state == "running"


def the_controls_say_that_they_wait_for_a_cell(lab, cluster):
    close = lab.find(BUTTON, "Close")
    close.click()
    lab.shows(BUTTON, "Really close")
    lab.run("import os, time\nwhile not os.path.exists('end'): time.sleep(0.1)")
    lab.shows(CARD, "wait until the running cell has ended")
    assert "Really close" not in lab.text(BUTTON)
    lab.double_click(close)
    Path("end").touch()
    lab.hides(CARD, "wait until the running cell")
    assert "Really close" not in lab.text(BUTTON)
    assert cluster.info().state == "running"


def the_card_closes_its_cluster(lab):
    lab.click_with_mouse(BUTTON, "Close")
    lab.click_with_mouse(BUTTON, "Really close")
    lab.shows(CARD, "was stopped by close()")
    lab.hides(BUTTON)


def the_fields_follow_the_chosen_pool(lab, slurm):
    pools = {"small": {"nworkers": 1}, "large": {"nworkers": 3}}
    lab.run(f"pooled = {slurm.call(queue='closed', head='here', pools=pools)}; pooled")
    choice = Select(lab.find(".mc-controls select"))
    assert lab.values(FIELD) == ["1", "0", "1"]
    choice.select_by_index(1)
    until(lambda: lab.values(FIELD) == ["3", "0", "3"])


def without_its_kernel_the_card_is_a_picture(lab):
    lab.end_kernel()
    lab.shows(CARD, PICTURE)
    assert not lab.text(BUTTON)

    lab.reload()
    lab.shows(CARD, PICTURE)
    lab.hides(".jp-OutputArea", "widget")
    assert not lab.text(BUTTON)


def the_sidebar_shuts_a_cluster_down(lab):
    sidebar_shows(lab, "was stopped by close()")
    lab.click(NEW, "new")
    sidebar_shows(lab, "Cluster 2")
    second = MPICluster.list()[-1]
    lab.click(f"{ENTRY}-stop")
    lab.hides(ENTRY, "Cluster 2")
    assert ended(second).cause == "stopped"
