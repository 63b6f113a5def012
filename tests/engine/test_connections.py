"""Connections within a node, and between nodes."""

import asyncio
import errno
import os

import numpy
import pytest
from distributed import Client
from distributed.comm import CommClosedError, connect, listen
from distributed.comm.registry import backends
from distributed.protocol import to_serialize
from distributed.security import Security

from mpicluster.engine import local_sockets, tls

SECURITY = Security.temporary()


async def echo(comm):
    try:
        while True:
            await comm.write(to_serialize(await comm.read()))
    except CommClosedError:
        comm.abort()


def talk(monkeypatch, conversation, security=SECURITY):
    async def main():
        monkeypatch.setitem(backends, "tls", local_sockets._Backend())
        async with listen("tls://127.0.0.1:0", echo, **SECURITY.get_listen_args("worker")) as heard:
            arguments = security.get_connection_args("worker")
            comm = await connect(
                heard.contact_address, timeout=0.5 + 60 * (security is SECURITY), **arguments
            )
            try:
                await conversation(comm)
            finally:
                await comm.close()

    asyncio.run(main())


@pytest.mark.parametrize("trusts_us", [True, False])
def test_a_stranger_is_refused(monkeypatch, trusts_us):
    stranger = Security.temporary()
    if trusts_us:
        stranger.tls_ca_file = SECURITY.tls_ca_file

    async def conversation(comm):
        await comm.write("let me in")
        await comm.read()

    with pytest.raises(OSError):
        talk(monkeypatch, conversation, stranger)


def test_a_nodes_processes_meet_in_a_private_folder_and_other_nodes_by_tls(slurm):
    async def way_to(address, dask_worker):
        comm = await dask_worker.rpc.connect(address)
        dask_worker.rpc.reuse(address, comm)
        folder = os.stat(local_sockets.folder)
        return comm.stream.socket.family.name, "cipher" in comm.extra_info, folder.st_mode & 0o777

    cluster = slurm.start(nworkers=2, cpus_per_task=2, processes=2)
    client = Client(cluster)
    cluster.wait()
    first, sibling, remote, _ = sorted(client.nthreads())
    assert client.run(way_to, sibling, workers=[first])[first] == ("AF_UNIX", False, 0o700)
    assert client.run(way_to, remote, workers=[first])[first] == ("AF_INET", True, 0o700)
    block = client.submit(numpy.arange, 2**21, workers=first)
    sums = [client.submit(numpy.sum, block, workers=to, pure=False) for to in (sibling, remote)]
    assert client.gather(sums) == [2**20 * (2**21 - 1)] * 2


@pytest.mark.parametrize("number", [errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ECONNRESET, None])
def test_a_network_that_stayed_down_is_told_from_a_peer_that_ended(monkeypatch, number):
    async def conversation(comm):
        reading = asyncio.ensure_future(comm.read())
        await asyncio.sleep(0)
        comm.stream.close(exc_info=OSError(number, "") if number else False)
        with pytest.raises(CommClosedError) as raised:
            await reading
        assert tls.has_timed_out(raised.value) == (number in (errno.ETIMEDOUT, errno.EHOSTUNREACH))

    talk(monkeypatch, conversation)
