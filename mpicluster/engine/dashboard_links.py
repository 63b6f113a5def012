"""A client that has only an address makes its link from the head's host and port, where no browser
is let in. This gives it ours."""

from collections.abc import Callable, Sequence

import distributed.client
import distributed.objects
from distributed.utils import format_dashboard_link

from ..store.formats import Endpoint

_links: dict[tuple[str, int], Callable[[], str | None]] = {}


def _format(host: str, port: int) -> str | None:
    link = _links.get((host, port))
    return link() if link else str(format_dashboard_link(host, port))


def replace(endpoints: Sequence[Endpoint], link: Callable[[], str | None]) -> None:
    _links.update({(endpoint.host, endpoints[0].http_port): link for endpoint in endpoints})
    for module in (distributed.client, distributed.objects):
        vars(module)["format_dashboard_link"] = _format
