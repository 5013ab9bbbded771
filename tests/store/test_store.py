"""Finding the store, sharing it on MySQL, and losing it."""

import json
import multiprocessing
import shutil
import sqlite3
from pathlib import Path

import optuna
import pytest
import sqlalchemy as sql

import sweeper
from sweeper.errors import RunError, StoreUnavailable
from sweeper.store import schema
from sweeper.store.database import Database, choose_url
from tests.support import mariadb
from tests.support.commands import (
    GATED,
    background,
    cli,
    script_spec,
    states,
    trials,
    wait_for,
    workers,
)

ONE = {"trials": 1}


@pytest.fixture(scope="module")
def mysql():
    with mariadb.Server() as server:
        yield server


def test_a_study_runs_in_a_folder_whose_name_reads_like_a_url(monkeypatch):
    folder = Path("me:password=1@lab").absolute()
    folder.mkdir()
    monkeypatch.chdir(folder)
    spec = script_spec(sweep=ONE, output_dir="new:a@b")
    cli("run", spec)
    assert states(spec) == states(storage=str(folder / "new:a@b/sweeper.db")) == ["complete"]


@pytest.mark.parametrize("path", ["me@lab/new.db", "password-study/new.db", "runs/v@2.db", "passwords.db"])
def test_a_new_path_may_hold_an_at_sign_or_the_word_password(path):
    assert choose_url(path).database == str(Path.cwd() / path)


@pytest.mark.parametrize(
    "text",
    [
        "postgresql:/me:hunter22@127.0.0.1:9/x",
        "postgresql//me:hunter22@127.0.0.1/x",
        "postgresql:///me:hunter22@127.0.0.1/x",
        "postgresql://me:a@127.0.0.1:9/hunter22@127.0.0.1/x",
        "me:hunter22@127.0.0.1/x",
        "me:hunter22/a@127.0.0.1/x",
        "/me:hunter22@127.0.0.1/x",
        "host=127.0.0.1 password = hunter22",
        "Server=127.0.0.1;Pwd=hunter22",
        "127.0.0.1/x?PASSWORD=hunter22",
    ],
)
def test_a_mistyped_url_is_neither_shown_nor_taken_for_a_file(text):
    with pytest.raises(sweeper.SweeperError, match="The storage") as refusal:
        choose_url(text)
    assert "hunter22" not in str(refusal.value)


@pytest.mark.parametrize("emptied", [False, True])
def test_a_deleted_file_is_no_outage_and_is_not_made_again(emptied):
    cli("run", script_spec(sweep=ONE))
    study = sweeper.open_study("demo")
    file = Path("sweeps/sweeper.db")
    if emptied:
        file.write_bytes(b"")
    else:
        file.unlink()
    for use in (study.trials, lambda: study.enqueue(x=0.5)):
        with pytest.raises(RunError, match="deleted or moved") as error:
            use()
        assert not isinstance(error.value, StoreUnavailable)
    assert file.exists() == emptied


def assert_driver_ends(remove, said, storage=None):
    with background("run", script_spec(GATED), *(["--storage", storage] if storage else [])) as driver:
        wait_for(lambda: trials(storage=storage)[0].progress == 0.5)
        remove()
        assert driver.wait(20) == 1
    log = Path("driver.log").read_text()
    assert said in log and "Traceback" not in log and not workers()


@pytest.mark.faults
@pytest.mark.parametrize("whole_folder", [False, True])
def test_a_driver_ends_when_its_file_is_deleted(whole_folder):
    file = Path("kept/store.db")
    assert_driver_ends(lambda: shutil.rmtree("kept") if whole_folder else file.unlink(), "deleted or moved", str(file))
    assert not file.exists()


@pytest.mark.faults
def test_a_driver_ends_when_its_postgres_database_is_dropped(postgres_server):
    url = postgres_server.new_database()
    assert_driver_ends(lambda: postgres_server.drop_database(url), "was dropped", url)


@pytest.mark.faults
def test_a_driver_ends_when_its_mysql_database_is_dropped(mysql):
    url = mysql.new_database()
    assert_driver_ends(lambda: mysql.execute(f"DROP DATABASE {sql.make_url(url).database}"), "was dropped", url)


@pytest.mark.faults
def test_first_drivers_on_mysql_take_turns_to_create_the_tables(mysql):
    forks = multiprocessing.get_context("fork")  # threads would take turns by themselves, at a cached property
    url = choose_url(mysql.new_database())
    together = forks.Barrier(6)

    def create():
        together.wait()
        Database(url).create()

    drivers = [forks.Process(target=create, daemon=True) for _ in range(6)]
    for driver in drivers:
        driver.start()
    for driver in drivers:
        driver.join(60)
    assert [driver.exitcode for driver in drivers] == [0] * 6
    assert Database(url).exists()


def as_format_1_was_first_made(url):
    """With the server's default collation."""
    optuna.storages.RDBStorage(url).engine.dispose()
    with sql.create_engine(url, poolclass=sql.NullPool).begin() as connection:
        schema.metadata.create_all(connection)
        connection.execute(sql.insert(schema.formats).values(version=1))


@pytest.mark.faults
@pytest.mark.parametrize("older", [False, True], ids=["new store", "older store"])
def test_mysql_keeps_apart_names_that_differ_in_case_or_accent(mysql, older):
    url = mysql.new_database()
    names = ["demo", "Demo", "démo", "試験"]
    if older:
        as_format_1_was_first_made(url)
    for name in names:
        cli("run", script_spec(name=name, sweep=ONE, search={"x": [0.5], "X": [2]}), "--storage", url)
    assert sorted(optuna.get_all_study_names(url)) == sorted(names)
    for name in names:
        assert states(name, url) == ["complete"]
        assert [trial.params for trial in optuna.load_study(study_name=name, storage=url).trials] == [
            {"x": 0.5, "X": 2}
        ]


@pytest.mark.faults
def test_an_older_mysql_store_serves_an_account_that_may_not_alter_it(mysql):
    url = mysql.new_database()
    as_format_1_was_first_made(url)
    name = sql.make_url(url).database
    mysql.execute("CREATE USER plain@localhost", f"GRANT SELECT, INSERT, UPDATE, DELETE ON {name}.* TO plain@localhost")
    cli("run", script_spec(sweep=ONE), "--storage", mysql.url(name, "plain").replace("+pymysql", ""))
    assert states(storage=url) == ["complete"]


@pytest.mark.parametrize("key", ["password", "passwd"])
def test_a_password_among_the_options_of_a_url_is_not_shown(key):
    assert "hunter22" not in Database(choose_url(f"mysql+pymysql://me@127.0.0.1:9/x?{key}=hunter22")).shown


def test_a_store_or_a_folder_in_a_newer_format_is_refused_and_left_alone():
    cli("run", script_spec())
    marker = Path("sweeps/demo/study.json")
    newer = json.dumps(json.loads(marker.read_text()) | {"format": 3})
    marker.write_text(newer)
    for command in ("run", "trials"):
        assert "sweeps/demo has format 3, and this sweeper reads up to 2" in cli(command, "demo.yaml", code=2).stderr
    assert marker.read_text() == newer
    with sqlite3.connect("sweeps/sweeper.db") as connection:
        assert connection.execute("SELECT version FROM sweeper_format").fetchall() == [(2,)]
        connection.execute("UPDATE sweeper_format SET version = 3")
    for command in ("run", "trials"):
        assert "sweeper.db has format 3, and this sweeper reads up to 2" in cli(command, "demo.yaml", code=2).stderr
