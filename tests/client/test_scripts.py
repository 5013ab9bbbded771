"""A user's script is a trial like any other. These run on the default sampler and pruner."""

import os
import signal
import sys
from pathlib import Path

import pytest

from sweeper.launchers import supervisor
from tests.support.commands import BOWL, background, cli, cli_json, script_spec, states, trials, wait_for, workers

ONE = {"search": {"x": [1]}}


def on_defaults(body=BOWL, **sections):
    return script_spec(body, **sections | {"sweep": {"pruner": "auto"} | sections.get("sweep", {})})


OBEDIENT = """
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
sweeper.report_metrics(0.12, eval_loss=0.1)
Path("pid").write_text(str(os.getpid()))
while not Path("go").exists():
    time.sleep(0.02)
sweeper.report_metrics(1, eval_loss=0.05)
"""


def test_a_script_that_leaves_cleanly_at_a_shutdown_is_run_again():
    with background("run", on_defaults(OBEDIENT, **ONE)) as driver:
        os.kill(int(wait_for(lambda: Path("pid").exists() and Path("pid").read_text())), signal.SIGTERM)
        wait_for(lambda: list(Path("sweeps").glob("**/exit-status")))
        driver.send_signal(signal.SIGTERM)
        driver.wait(60)
    assert states() == ["paused"]
    Path("go").touch()
    assert cli_json("run", "demo.yaml")["best"]["value"] == 0.05


def test_a_script_that_ends_early_by_itself_can_win_and_best_says_so():
    said = cli("run", on_defaults("sweeper.report_metrics(0.12, eval_loss=1)", **ONE)).stdout
    assert "ended early: its script exited at 12%" in said


def test_a_last_report_just_short_of_the_end_is_the_end():
    spec = on_defaults(
        "sweeper.report_metrics(0.999, eval_loss=x)", search={"x": [1, 2, 3]}, sweep={"pruner": "halving"}
    )
    assert "ended early" not in cli("run", spec, "--set", "sweep.start_from=[{x: 1}]").stdout
    assert states() == ["complete"] * 3


@pytest.mark.parametrize("number", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_signal_that_a_shell_reports_is_a_kill(number):
    body = f"""
    if not Path("once").exists():
        Path("once").touch()
        signal.signal(signal.{number}, signal.SIG_DFL)
        os.kill(os.getpid(), signal.{number})
    sweeper.report_metrics(1, eval_loss=1)
    """
    cli("run", on_defaults(body, command=["sh", "-c", f"{sys.executable} demo.py; exit $?"], **ONE))
    assert [(trial.state, trial.attempts) for trial in trials()] == [("complete", 2)]


@pytest.mark.faults
@pytest.mark.parametrize(("fault", "words"), [("sys.exit(3)", "rank 1 exited with code 3"), ("{}[7]", "KeyError: 7")])
def test_a_rank_that_fails_under_the_users_torchrun_gives_its_own_error(fault, words):
    command = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "demo.py"]
    cli("run", on_defaults(f"{fault} if os.environ['RANK'] == '1' else time.sleep(60)", command=command, **ONE), code=1)
    assert [(trial.attempts, words in trial.error) for trial in trials()] == [(1, True)]


def test_the_time_of_a_discarded_attempt_does_not_count_toward_the_limit():
    body = """
    time.sleep(1)
    if len(list(Path().glob("tried-*"))) < 4:
        Path(f"tried-{os.getpid()}").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    sweeper.report_metrics(1, eval_loss=1)
    """
    cli("run", on_defaults(body, sweep={"trial_timeout": "4s"}, **ONE))
    assert states() == ["complete"] and trials()[0].seconds > 5


def test_a_stopped_supervisor_does_not_defeat_the_stall_limit():
    spec = on_defaults("Path('began').touch(); time.sleep(300)", sweep={"stall_timeout": "2s"}, **ONE)
    with background("run", spec) as driver:
        wait_for(Path("began").exists)
        next(process for process in workers() if supervisor.__file__ in process.cmdline()).suspend()
        assert driver.wait(60) == 1
    assert "stalled" in trials()[0].error and not workers()


def test_each_trial_has_its_number_and_a_folder_that_best_shows():
    body = """
    assert sys.argv[1:] == [os.environ["SWEEPER_TRIAL"], os.environ["SWEEPER_TRIAL_DIR"]]
    if x < 3:
        Path(sys.argv[2], "model").write_text(sys.argv[1])
    sweeper.report_metrics(1, eval_loss=x)
    """
    spec = on_defaults(body, command=["python", "demo.py", "{trial}", "{trial_dir}"], search={"x": [1, 2, 3]})
    said, found = cli("run", spec).stdout, sorted(trials(), key=lambda trial: trial.value)
    assert [Path(trial.weights, "model").read_text() for trial in found[:2]] == [str(t.number) for t in found[:2]]
    assert found[2].weights is None and found[0].weights in said


def test_a_searched_name_keeps_its_meaning():
    body = "sweeper.report_metrics(1, eval_loss=float(sys.argv[1]))"
    cli("run", on_defaults(body, command=["python", "demo.py", "{trial}"], search={"trial": [7]}))
    assert trials()[0].value == 7


def test_a_trainers_name_for_the_metric_is_understood_and_a_classifier_has_no_perplexity():
    spec = on_defaults(
        "sweeper.report_metrics(1, eval_accuracy=0.9, eval_loss=0.3)", sweep={"metric": "accuracy"}, **ONE
    )
    assert "perplexity" not in cli("run", spec).stdout
    assert (trials()[0].value, trials()[0].perplexity) == (0.9, None)


def test_a_metric_that_is_not_reported_is_named_at_the_first_report():
    with background("run", on_defaults("sweeper.report_metrics(0.1, acc=1); time.sleep(300)", sweep={"metric": "f1"})):
        wait_for(lambda: "reports acc, but so far not sweep.metric, which is f1" in Path("driver.log").read_text(), 30)


def test_a_report_that_no_decision_hangs_on_does_not_wait_for_the_driver():
    body = """
    import psutil, sweeper.client.channel
    sweeper.client.channel.DECISION_WAIT_SECONDS = 1000
    driver = psutil.Process().parent().parent()
    driver.suspend()
    for step in range(1, 100):
        sweeper.report_metrics(step / 1000, eval_loss=2)
    driver.resume()
    sweeper.report_metrics(1, eval_loss=1)
    """
    with background("run", on_defaults(body, **ONE)) as driver:
        assert driver.wait(60) == 0
    assert len(trials()[0].history) == 100


def test_ranks_get_the_same_answer_though_one_asks_before_a_stop_and_one_after():
    body = """
    if "RANK" not in os.environ:
        ranks = [subprocess.Popen([sys.executable, __file__], env=os.environ | {"RANK": rank}) for rank in "01"]
        sys.exit(max(rank.wait() for rank in ranks))
    import sweeper.client.channel
    sweeper.client.channel.DECISION_WAIT_SECONDS = 0.2
    rank = os.environ["RANK"]
    while rank == "0" and not Path("1").exists():
        time.sleep(0.01)
    sweeper.client.channel.DECISION_WAIT_SECONDS = 20 if rank == "0" else 0.2
    Path(rank).write_text(str(sweeper.report_metrics(0.1, eval_loss=float("nan") if rank == "0" else 1)))
    """
    cli("run", on_defaults(body, **ONE), code=1)
    assert states() == ["diverged"] and Path("0").read_text() == Path("1").read_text()
