"""What the search starts, finishes and cuts short, with a budget and without."""

import subprocess
import sys
from dataclasses import replace

import pytest

from sweeper.protocol.history import HistoryPoint
from sweeper.protocol.spans import Span
from sweeper.search import scheduler
from sweeper.search.auto.acquisition import Acquisition
from sweeper.search.ranking import as_reported
from sweeper.store.records import TrialRecord
from tests.support.search import AT, spec_of, strict, study_of, with_curve

# Prints the most threads that any BLAS had while the search fitted its forecast.
THREADS = """
import threadpoolctl
from sweeper.search.auto import acquisition
from tests.support.search import forgetful, spec_of, study_of

seen = []
begin = acquisition.Acquisition.__init__
def noting(*arguments, **named):
    seen.extend(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
    begin(*arguments, **named)
acquisition.Acquisition.__init__ = noting
study_of(spec_of(trials=3), forgetful)
print(max(seen))
"""


def chances_of_parked(spec, records):
    trials = as_reported(spec, records)
    prospects = Acquisition(spec, trials, strict()).prospects([trial for trial in trials if trial.parked])
    return [prospect.chance for prospect in prospects.values()]


def timed(trial, seconds):
    trial.spans = [Span(host="here", devices="cpu", count=1, layout="ddp", start=0.0, end=seconds)]
    return trial


@pytest.mark.parametrize("select", ["best", "last"])
def test_without_a_budget_a_trial_that_is_likelier_than_not_to_win_is_finished(select):
    order = {}

    def each_better_than_the_last(params, at):
        return {"eval_loss": 2 + 0.2 / at - 0.1 * order.setdefault(params["x"], len(order))}

    spec = spec_of(trials=8, select=select)
    trials = study_of(spec, each_better_than_the_last)
    assert max(chances_of_parked(spec, trials)) < 0.5


def test_without_a_budget_a_parked_trial_that_has_become_likely_to_win_goes_on():
    def losses(number):
        return [2 + 0.2 / at - 0.1 * number for at in AT]

    trials = [with_curve(*losses(number), state="complete", number=number) for number in range(5)]
    parked = replace(with_curve(losses(7)[0], state="paused", number=7), number=5, parked=True)
    spec = spec_of(trials=6)
    assert chances_of_parked(spec, [*trials, parked])[0] > 0.5
    assert scheduler.next_trial(spec, [*trials, parked], strict(parks=True)) == 5


def test_what_a_script_may_have_to_repeat_after_a_kill_must_fit_in_the_budget_too():
    winner = with_curve(4, 3, 2, 1, state="complete")
    cut_off = replace(with_curve(5, 4, 3, state="paused", number=1), may_redo=0.25)
    assert scheduler.next_trial(spec_of(budget=2.25), [winner, cut_off], strict()) == 1
    assert scheduler.next_trial(spec_of(budget=2.2), [winner, cut_off], strict()) is None


def test_the_budget_that_a_diverged_trial_leaves_buys_a_winner():
    spec = spec_of(budget=1)
    context = strict(parks=True)
    trials = [with_curve(99.0, state="diverged")]
    trial = TrialRecord(1, scheduler.next_trial(spec, trials, context).params, "running")
    for at in AT:
        trial.progress = at
        trial.history.append(HistoryPoint(at, {"eval_loss": 1 / at}))
        if stop := scheduler.decide(spec, trial, trials, context):
            break
    assert (stop.state, trial.progress) == ("complete", 0.5)


def test_with_a_winner_no_trial_starts_that_could_not_finish():
    trials = [with_curve(4, 3, 2, 1, state="complete"), with_curve(9, state="pruned", number=1)]
    assert scheduler.next_trial(spec_of(budget=2), trials, strict()) is None
    assert scheduler.next_trial(spec_of(budget=2.125), trials, strict()) is not None


def test_a_trial_that_is_nearly_done_is_not_cut_off_when_device_time_runs_out():
    winner = timed(with_curve(4, 3, 2, 1, state="complete"), 9)
    saving = timed(with_curve(5, 4, 3, 0.5, number=1), 9)
    behind = timed(with_curve(6, 5, number=2), 2)
    spec = spec_of(budget="20s", select="last")
    ended = scheduler.out_of_time(spec, [winner, saving, behind], strict())
    assert [(trial.number, stop.state) for trial, stop in ended] == [(2, "pruned")]
    assert not scheduler.out_of_time(spec_of(budget="21s", select="last"), [winner, saving, behind], strict())


def test_when_device_time_runs_out_the_trial_within_the_limits_is_the_one_that_completes():
    within = timed(with_curve(5, 4), 5)
    past = timed(with_curve(3, 2, 1, number=1), 5)
    for trial, size in ((within, 1), (past, 9)):
        trial.history = [point.with_scores({"size": size}) for point in trial.history]
    ended = scheduler.out_of_time(spec_of(budget="9s", limits={"size": {"max": 2}}), [within, past], strict())
    assert [stop.state for _, stop in ended] == ["complete", "pruned"]


def test_the_search_leaves_the_other_cores_to_the_trials(monkeypatch, request):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.chdir(request.config.rootpath)
    assert subprocess.check_output([sys.executable, "-c", THREADS], text=True) == "1\n"
