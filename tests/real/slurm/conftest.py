import pytest
from systems import output


@pytest.fixture
def take_down(slurm):
    nodes = []

    def take(node):
        nodes.append(node)
        output("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")

    yield take
    for node in nodes:
        if "down" in output("sinfo", "--noheader", f"--nodes={node}", "--format=%T"):
            output("scontrol", "update", f"NodeName={node}", "State=RESUME")
