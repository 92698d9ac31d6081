"""Two real gloo ranks that stay up between tests, and run one function on both at a time."""

import importlib
import multiprocessing
import multiprocessing.connection
import os
import socket
import traceback
from pathlib import Path

import pytest

from tests.economies import economize, freeze_the_heap
from tests.processes import LONGEST_S, run_python

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parent.parent)}


def loopback_store(**options):
    """Given no socket, a store would listen on every interface."""
    import torch.distributed as dist

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        **options,
    )


def _serve(rank, connection):
    os.environ.update(ENVIRONMENT)
    import torch
    import torch.distributed as dist

    from workbench.measure import paired

    economize()
    paired.PATIENCE_S, paired._ENOUGH_ROUNDS = 0.0, paired.FEWEST_ROUNDS
    if rank == 0:
        store = loopback_store()
        connection.send(store.port)
    else:
        store = dist.TCPStore("127.0.0.1", connection.recv())
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    while True:
        module, name, folder, arguments = connection.recv()
        os.environ["WORKBENCH_STORE"] = folder
        torch.manual_seed(0)
        torch._dynamo.reset()
        try:
            function = getattr(importlib.import_module(module), name)
            freeze_the_heap()
            connection.send((function(rank, *arguments), None))
        except BaseException:
            connection.send((None, traceback.format_exc()))


class Ranks:
    def __init__(self):
        self._processes, self._connections = [], []

    def __call__(self, function, *arguments):
        """What ``function(rank, *arguments)`` returns on each rank. A hang fails the test."""
        if not self._processes:
            self._start()
        for connection in self._connections:
            connection.send(
                (function.__module__, function.__name__, os.environ["WORKBENCH_STORE"], arguments)
            )
        answers = {}
        while len(answers) < 2:
            waiting = [connection for connection in self._connections if connection not in answers]
            ready = multiprocessing.connection.wait(waiting, LONGEST_S)
            for connection in ready:
                answers[connection], error = connection.recv()
                if error:
                    self.close()
                    pytest.fail(error, pytrace=False)
            if not ready:
                self.close()
                pytest.fail("The ranks hang.")
        return [answers[connection] for connection in self._connections]

    def _start(self):
        # Forked ranks would share hashes and addresses, which would hide an order that differs between ranks.
        context = multiprocessing.get_context("spawn")
        for rank in range(2):
            ours, theirs = context.Pipe()
            self._connections.append(ours)
            self._processes.append(context.Process(target=_serve, args=(rank, theirs)))
            self._processes[-1].start()
            theirs.close()
        self._connections[1].send(self._connections[0].recv())

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._connections = [], []


def torchrun(*arguments, cwd, env=None):
    """Runs torchrun with two ranks. It takes over a store that its process already has on its port."""
    launcher = (
        "import sys; from torch.distributed import run; from tests.ranks import loopback_store;"
        "store = loopback_store(multi_tenant=True);"
        "run.main(['--nproc-per-node=2', '--master-addr=127.0.0.1', f'--master-port={store.port}',"
        "*sys.argv[1:]])"
    )
    return run_python(launcher, *arguments, cwd=cwd, env={**ENVIRONMENT, **(env or {})})
