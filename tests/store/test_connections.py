"""A program that reads studies must not use up the connections that their drivers need."""

import contextlib
import gc
import multiprocessing
import os
import socket
from pathlib import Path

import psutil
import pytest

import sweeper
from tests.support.commands import script_spec, states


@pytest.fixture(autouse=True)
def no_garbage_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def server_storage(postgres_server):
    storage = postgres_server.new_database()
    sweeper.run(script_spec(sweep={"trials": 1}), storage=storage)
    gc.collect()
    return storage


def client_ports(server):
    """One for each connection of this process to the server. psutil can miss one while other tests open theirs."""
    ports = set()
    for entry in list(Path("/dev/fd").iterdir()):
        if not entry.is_socket():
            continue
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(int(entry.name))) as copy:
            if copy.getpeername() == ("127.0.0.1", server.port):
                ports.add(copy.getsockname()[1])
    return ports


def test_a_study_that_is_dropped_leaves_no_connection(postgres_server, server_storage):
    before = client_ports(postgres_server)
    assert states(storage=server_storage) == ["complete"]
    with pytest.raises(sweeper.InputError):
        sweeper.open_study("another", server_storage)
    assert client_ports(postgres_server) == before


def test_a_study_that_is_dropped_leaves_no_sqlite_file_open():
    sweeper.run(script_spec(sweep={"trials": 1}))
    gc.collect()
    assert states() == ["complete"]
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(os.path.realpath("sweeps"))]


def test_more_open_studies_than_the_server_has_connections_share_one(postgres_server, server_storage):
    before = client_ports(postgres_server)
    opened = [sweeper.open_study("demo", server_storage) for _ in range(110)]
    shared = client_ports(postgres_server) - before
    assert len(shared) == 1
    del opened[1:]
    assert opened[0].best().number == 0
    assert client_ports(postgres_server) - before == shared


def test_a_forked_process_neither_uses_nor_ends_its_parents_connection(postgres_server, server_storage):
    held = [sweeper.open_study("demo", server_storage)]
    parents = client_ports(postgres_server)

    def read_in_child():
        own = sweeper.open_study("demo", server_storage)
        assert own.best().number == 0 and len(client_ports(postgres_server) - parents) == 1
        held.clear()
        gc.collect()

    child = multiprocessing.get_context("fork").Process(target=read_in_child, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert held[0].best().number == 0
    assert client_ports(postgres_server) == parents
