"""What the doctor's job finds: each node tells the probe, and the probe tells the login host."""

from msgspec import Struct

from ..store.formats import Endpoint

#: For each interface, why it cannot be reached; None if it can.
Problems = dict[str, str | None]


class _Answer(Struct, tag=True):
    host: str


class Survey(_Answer):
    python: str
    versions: dict[str, str | None]
    interfaces: dict[str, str]
    #: What is wrong with it, as in "is not seen from".
    workdir: str | None = None
    sees_cwd: bool = True
    #: None from a node that cannot read the keys.
    to_head: Problems | None = None
    to_login: Problems | None = None


class Imports(_Answer):
    seconds: float = 0
    error: str | None = None


class World(_Answer):
    size: int


Answer = Survey | Imports | World


class Tried(Struct):
    """One launcher."""

    command: str
    problem: str | None
    lines: tuple[str, ...]


class Findings(Struct):
    endpoints: list[Endpoint] = []
    mpi: str | None = None
    nodes: dict[str, Survey] = {}
    imports: dict[str, Imports] = {}
    #: The user's launcher, and ours.
    given: Tried | None = None
    own: Tried | None = None
    has_submitted: bool = False
    #: By the name of the step that failed.
    errors: dict[str, str] = {}
