"""What the centre's end of a tunnel tells the laptop, one line at a time.

The two may be of different versions, so fields may be added here, but never changed.
"""

from msgspec import Struct

#: The command, which is not for users.
COMMAND = "tunnel-end"
#: Starts each line, as a wrapper of the command may print too.
PREFIX = "mpicluster-offer "


class Offer(Struct):
    name: str = ""
    #: Names this very cluster, when the tunnel is opened again.
    folder: str = ""
    #: The scheduler, as the login host reaches it.
    host: str = ""
    port: int = 0
    #: On the login host's loopback.
    dashboard_port: int = 0
    dashboard_page: str = ""
    #: Empty without TLS, and when only the dashboard is wanted.
    certificate: str = ""
    key: str = ""
    #: If this is set, the others are not: the name of the error's class, and its message.
    error: tuple[str, str] | None = None
