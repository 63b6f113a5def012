"""The relay's process. It is given a cluster's folder, and a socket that already listens."""

import asyncio
import socket
import sys
from pathlib import Path

from ..store.record import Record
from .relay import serve

if __name__ == "__main__":
    folder, descriptor = sys.argv[1:]
    asyncio.run(serve(Record.in_folder(Path(folder)), socket.socket(fileno=int(descriptor))))
