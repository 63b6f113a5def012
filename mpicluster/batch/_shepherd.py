"""The name by which a running head of release 5c0969c starts a local job."""

import sys

from .systems._local_job import main

main(*sys.argv[1:])
