"""A real, throwaway PostgreSQL server on loopback."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

PASSWORD = "s3cret-of-the-tests"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __enter__(self):
        found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
        if found[0] is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL's server programs are not installed")
        self.programs, self.port, self.names = Path(found[0]).resolve().parent, free_port(), itertools.count()
        self.folder = Path(tempfile.mkdtemp(prefix="sweeper-postgres-"))
        self.user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        (self.folder / "password").write_text(PASSWORD)
        if self.user:
            shutil.chown(self.folder, self.user)
        self.run(
            "initdb",
            "-D",
            "data",
            "-U",
            "sweeper",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--no-sync",
            "-E",
            "UTF8",
        )
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def run(self, program, *arguments):
        subprocess.run(
            [self.programs / program, *arguments], cwd=self.folder, user=self.user, check=True, capture_output=True
        )

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' -c fsync=off"
        self.run("pg_ctl", "-D", "data", "-l", "log", "-w", "-o", options, "start")

    def stop(self):
        if (self.folder / "data" / "postmaster.pid").exists():
            self.run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    def url(self, name):
        return f"postgresql://sweeper:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        import psycopg

        name = f"study{next(self.names)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        import psycopg

        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")
