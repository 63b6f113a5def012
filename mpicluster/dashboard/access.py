"""Who may see the dashboard. The relay and the head each check for themselves."""

import hmac
from typing import TYPE_CHECKING

from ..net import keys
from ..store.record import Record

if TYPE_CHECKING:
    from tornado.httputil import HTTPServerRequest

PARAMETER = "token"
REFUSAL = (
    "This dashboard needs its token. Open the whole link that cluster.dashboard_link or "
    "`mpicluster dashboard` gives.\n"
)


def is_same(offered: str | bytes, secret: str) -> bool:
    data = offered if isinstance(offered, bytes) else offered.encode(errors="replace")
    return hmac.compare_digest(data, secret.encode())


class Access:
    def __init__(self, record: Record) -> None:
        #: Links get saved in notebooks, so theirs is not the token that commands the head.
        self.token = hmac.digest(keys.token(record).encode(), b"dashboard", "sha256")[:24].hex()
        #: The same right, as a folder of the link. Dask's sidebar drops a link's query, and a frame
        #: of another host's page gets no cookie, but every relative address keeps the folder.
        self.folder = self.token[:24]

    def is_in_query(self, request: "HTTPServerRequest") -> bool:
        offered = request.query_arguments.get(PARAMETER, ())
        return any(is_same(value, self.token) for value in offered)

    def page_below_folder(self, request: "HTTPServerRequest") -> str | None:
        """None unless the path has the folder. What a proxy has left before it does not count."""
        parts = request.path.split("/")
        found = (k for k, part in enumerate(parts) if is_same(part, self.folder))
        return next(("".join(f"/{part}" for part in parts[k + 1 :]) for k in found), None)

    def admits(self, request: "HTTPServerRequest") -> bool:
        """A wrong one does not spoil a right one: a proxy passes on Jupyter's own too."""
        header = request.headers.get("Authorization", "")
        return self.is_in_query(request) or is_same(header, f"token {self.token}")
