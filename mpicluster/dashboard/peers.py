"""Whether a connection on the loopback comes from this account.

The user's browser, Jupyter's proxy and the far end of `ssh -L` all run under it.
"""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil

Address = tuple[str, int]
TCP_TABLE = Path("/proc/net/tcp")
#: In some other states, the table gives every socket to root.
_ESTABLISHED = "01"


def _as_in_table(address: Address) -> str:
    host, port = address
    return f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"


def _is_ours_in_table(peer: Address, listener: Address) -> bool:
    wanted = [_as_in_table(peer), _as_in_table(listener), _ESTABLISHED]
    with TCP_TABLE.open() as table:
        for row in map(str.split, table):
            if row[1:4] == wanted:
                return int(row[7]) == os.geteuid()
    return False


def _is_held_by_our_process(peer: Address, listener: Address) -> bool:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().effective != os.geteuid():
                continue
            ends = [(each.laddr, each.raddr) for each in process.net_connections("tcp4")]
            if (peer, listener) in ends:
                return True
    return False


def is_own_account(peer: Address, listener: Address) -> bool:
    """Whether the socket at `peer` that is connected to `listener` is this user's."""
    if TCP_TABLE.exists():  # Linux hides the open files of sshd, even from their user
        return _is_ours_in_table(peer, listener)
    return _is_held_by_our_process(peer, listener)
