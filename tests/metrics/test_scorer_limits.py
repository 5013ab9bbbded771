"""A scorer's time limit holds, and its processes end, whatever it does inside its own process."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from sweeper.errors import ScorerFailed
from sweeper.metrics.scoring import Scoring
from sweeper.spec.settings import Measure
from tests.metrics.test_scorers import QUESTIONS, call
from tests.support.commands import wait_for

# One child has a session of its own and no environment, and another has lost its parent too.
ESCAPING = """
import os, signal, subprocess, time
from pathlib import Path
def check():
    alone = subprocess.Popen(["/bin/sleep", "300"], start_new_session=True, env={variables})
    orphan = subprocess.check_output("sleep 300 >/dev/null & echo $!", shell=True, start_new_session=True)
    Path("partial").write_text(f"{{os.getpid()}} {{alone.pid}} {{int(orphan)}}")
    Path("partial").rename("pids")
    {ending}
"""
CALLER = """
import signal, sys
from pathlib import Path
from sweeper.metrics.scoring import Scoring
from sweeper.protocol.examples import Question
from sweeper.spec.settings import Measure
signal.signal(signal.SIGTERM, getattr(signal, sys.argv[1]))
print(Scoring([Question(0, 0, "", "")], Path.cwd()).rows("mine", Measure(scorer="checks.py:check"), [["a"]])[0])
"""


def survivors():
    """Returns those of the scorer's noted processes that still run."""
    if not Path("pids").exists():
        return []
    alive = []
    for pid in Path("pids").read_text().split():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(int(pid))
            if process.status() != "zombie" and process.cwd() == str(Path.cwd()):
                alive.append(process)
    return alive


@pytest.fixture(autouse=True)
def no_survivors(in_scratch_folder):
    yield
    for process in survivors():
        process.kill()


def test_a_scorer_that_has_run_pytest_still_runs_out_of_time(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    Path("test_answer.py").write_text("def test_it(): assert False")
    source = """
    import time, pytest
    def check():
        pytest.main(["-q", "-p", "no:cacheprovider", "test_answer.py"])
        time.sleep(8)
        return [1, 1]
    """
    with pytest.raises(ScorerFailed, match=r"ran past its timeout \(2s\)"):
        call(source, timeout=2)


def test_a_scorer_that_ignores_every_signal_runs_out_of_time():
    source = """
    import faulthandler, signal, time
    def check():
        faulthandler.cancel_dump_traceback_later()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(8)
        return [1, 1]
    """
    with pytest.raises(ScorerFailed, match=r"ran past its timeout \(0.2s\).$"):
        call(source, timeout=0.2)


def test_each_stored_evaluation_has_the_whole_time():
    Path("checks.py").write_text("import time\ndef check():\n    time.sleep(0.1)\n    return [1, 1]")
    measure = Measure(scorer="checks.py:check", timeout=1.5)
    assert Scoring(QUESTIONS, Path.cwd()).rows("mine", measure, [["1", "2"]] * 17)[0] == [[1, 1]] * 17


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("return [1, 1]", None),
        ("time.sleep(300)", "ran past its timeout"),
        ("os.killpg(0, signal.SIGKILL)", "died of SIGKILL"),
    ],
)
def test_children_that_leave_the_scorers_group_end_with_it(ending, said):
    with pytest.raises(ScorerFailed, match=said) if said else contextlib.nullcontext():
        call(ESCAPING.format(ending=ending, variables="{}"), timeout=1.5 if "sleep" in ending else 60)
    assert len(Path("pids").read_text().split()) == 3 and not survivors()


@pytest.mark.parametrize("killed", ["caller", "scorer's parent"])
def test_a_kill_of_the_process_above_ends_the_scorer_and_its_children(killed):
    Path("checks.py").write_text(ESCAPING.format(ending="time.sleep(300)", variables="None"))
    with subprocess.Popen([sys.executable, "-c", CALLER, "SIG_DFL"], stderr=subprocess.DEVNULL) as caller:
        wait_for(Path("pids").exists)
        scorer, *children = survivors()
        assert len(children) == 2
        os.kill(caller.pid if killed == "caller" else scorer.ppid(), signal.SIGKILL)
    wait_for(lambda: not survivors(), 10)


def test_a_clusters_warning_of_pre_emption_does_not_fail_the_scorer():
    source = "import os, time\ndef check():\n    open('begun', 'w')\n"
    Path("checks.py").write_text(source + "    while not os.path.exists('go'): time.sleep(0.01)\n    return [1]")
    with subprocess.Popen([sys.executable, "-c", CALLER, "SIG_IGN"], stdout=subprocess.PIPE, text=True) as caller:
        wait_for(Path("begun").exists)
        for process in psutil.Process(caller.pid).children(recursive=True):
            process.terminate()
        Path("go").touch()
        assert caller.communicate()[0] == "[[1.0]]\n"
