"""A real, throwaway MariaDB server that listens only on a socket in a private folder."""

import contextlib
import getpass
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pymysql
import pytest

from tests.support.commands import wait_for


class Server:
    def __enter__(self):
        program = shutil.which("mariadbd") or shutil.which("mariadbd", path="/usr/sbin")
        if program is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("MariaDB's server programs are not installed")
        self.folder, self.names = Path(tempfile.mkdtemp(prefix="sweeper-mariadb-")), itertools.count()
        self.socket = str(self.folder / "socket")
        options = ["--no-defaults", f"--datadir={self.folder}/data", f"--user={getpass.getuser()}"]
        options += ["--skip-networking", "--loose-feedback=OFF", "--innodb-log-file-size=8M", "--debug-no-sync"]
        setup = ["--auth-root-authentication-method=normal", "--skip-test-db", "--skip-name-resolve"]
        subprocess.run(["mariadb-install-db", *options, *setup], check=True, capture_output=True)
        self.process = subprocess.Popen(
            [program, *options, f"--socket={self.socket}", f"--log-error={self.folder}/log"], stderr=subprocess.DEVNULL
        )
        try:
            wait_for(self.answers, 60)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder)

    def answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with contextlib.suppress(pymysql.OperationalError):
            return Path(self.socket).exists() and self.execute("SELECT 1")

    def execute(self, *statements):
        with pymysql.connect(unix_socket=self.socket, user="root", autocommit=True) as connection:
            cursor = connection.cursor()
            for statement in statements:
                cursor.execute(statement)
            return cursor.fetchall()

    def url(self, name, user="root"):
        return f"mysql+pymysql://{user}@localhost/{name}?unix_socket={self.socket}"

    def new_database(self):
        name = f"study{next(self.names)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)
