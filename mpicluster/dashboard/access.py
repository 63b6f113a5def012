"""The dashboard's tokens, and where a request may carry one."""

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
    """A token that opens Dask's pages, but cannot command the head.

    The one that is `owner_only` may be saved in a notebook: the relay takes it only from its own
    account, and the head does not know it.
    """

    def __init__(self, record: Record, *, owner_only: bool = False) -> None:
        purpose = b"dashboard, for its owner" if owner_only else b"dashboard"
        self.token = hmac.digest(keys.token(record).encode(), purpose, "sha256")[:24].hex()
        #: The same right, as a folder of the link. Dask's sidebar drops a link's query, and a frame
        #: of another host's page gets no cookie, but every relative address keeps the folder.
        self.folder = self.token[:24]

    def page_below_folder(self, request: "HTTPServerRequest") -> str | None:
        """Return the path after the folder, or None if it has no such folder."""
        parts = request.path.split("/")
        for index, part in enumerate(parts):  # a proxy may have left its prefix
            if is_same(part, self.folder):
                return "/".join(["", *parts[index + 1 :]])
        return None

    def admits(self, request: "HTTPServerRequest") -> bool:
        """Whether the request has the token in its path, its query or its header.

        A wrong one does not spoil a right one, as a proxy passes on Jupyter's own too.
        """
        if self.page_below_folder(request) is not None:
            return True
        if is_same(request.headers.get("Authorization", ""), f"token {self.token}"):
            return True
        offered = request.query_arguments.get(PARAMETER, ())
        return any(is_same(value, self.token) for value in offered)
