"""The notebooks run as they stand, and give the right answers."""

import base64
import json

import nbformat
import pytest
from nbclient import NotebookClient
from support import PATIENCE, ROOT, ended, onlooker

NOTEBOOKS = ROOT / "notebooks"


def cells_of(name):
    return nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4).cells


def execute(cells, expression):
    """In a new kernel. Returns the expression's value at the end, and every cell's outputs."""
    last = nbformat.v4.new_code_cell(f"print(__import__('json').dumps({expression}))")
    notebook = nbformat.v4.new_notebook(cells=[*cells, last])
    NotebookClient(notebook, kernel_name="python3", timeout=PATIENCE).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not [output for output in outputs if "Traceback" in output.get("text", "")]
    printed = [output.text for output in notebook.cells[-1].outputs if output.name == "stdout"]
    return json.loads("".join(printed)), outputs


def shown(outputs, kind):
    return [output.data[kind] for output in outputs if kind in output.get("data", {})]


@pytest.fixture(autouse=True)
def own_jupyter_folders(folder, monkeypatch):
    """So that the kernel is this environment's, and reads nobody's profile."""
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(folder / variable.lower()))


@pytest.mark.parametrize("name", [path.stem for path in sorted(NOTEBOOKS.glob("*.ipynb"))])
def test_a_notebook_is_stored_without_outputs_and_has_one_line_to_change(name):
    code = [cell for cell in cells_of(name) if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    lines = [line for cell in code for line in cell.source.splitlines()]
    (line,) = [line for line in lines if "MPICluster.local" in line]
    assert "# on Slurm: MPICluster.slurm(" in line


def test_the_quick_start_finds_its_result_again_in_a_new_kernel(local):
    cells = cells_of("quickstart")
    restart = next(k for k, cell in enumerate(cells) if "## After a restart" in cell.source)
    job_id, _ = execute(cells[:restart], "cluster.job_id")
    assert local.has_job(job_id)

    pi, outputs = execute(cells[restart:], "pi")
    assert pi == pytest.approx(3.1416, abs=0.01)
    assert job_id in shown(outputs, "text/html")[0]
    assert not local.has_job(job_id)


def test_the_climate_analysis_finds_the_warming_that_was_put_in(local):
    found, outputs = execute(
        cells_of("climate"),
        "[global_trend, float(abs(trend - warming).max()), "
        "int(climatology.sel(lat=52.5).idxmax()), int(climatology.sel(lat=-52.5).idxmax())]",
    )
    global_trend, worst_error, *warmest_months = found
    assert global_trend == pytest.approx(0.15 + 0.45 / 14, abs=0.005)  # sin^6, over one hemisphere
    assert worst_error < 0.04
    assert warmest_months == [7, 1]
    (plot,) = shown(outputs, "image/png")
    assert len(base64.b64decode(plot)) > 30_000
    assert onlooker().status is None


def test_the_ensemble_retries_its_large_member_and_ends_by_itself(local):
    cells = cells_of("ensemble")
    members = next(k for k, cell in enumerate(cells) if "def simulate" in cell.source)
    cells.insert(members, nbformat.v4.new_code_cell(cells[members].source))  # as if run twice
    results, _ = execute(cells, "list(results.values())")
    assert results == pytest.approx([0.8 * forcing for forcing in range(1, 9)], abs=0.01)
    info = ended(onlooker())
    assert (info.cause, "close_when_done" in info.reason) == ("finished", True)
    assert [attempt.resources.memory // 2**20 for attempt in info.attempts] == [500, 1500]
    assert info.attempts[0].cause == "out of memory"


def test_the_simulation_finds_the_diffusivities_that_were_put_in(local):
    found, outputs = execute(cells_of("simulation"), "found.values.tolist()")
    assert found == pytest.approx([0.1, 0.2, 0.3, 0.4], rel=1e-6)
    assert shown(outputs, "image/png")
    assert onlooker().status is None
