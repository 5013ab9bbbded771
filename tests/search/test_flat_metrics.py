"""A metric that is flat at zero early on must not mislead the search."""

import math
import statistics

import pytest

from benchmarks import replay
from sweeper.protocol.history import HistoryPoint
from sweeper.search.trials import selected
from sweeper.store.records import TrialRecord
from tests.support.search import AT, made_up_task, prune_reason, spec_of, study_of


def solving(*points, number=0, state="complete"):
    history = [
        HistoryPoint(at, {"solved": solved, "eval_loss": loss}) for at, (solved, loss) in zip(AT, points, strict=False)
    ]
    return TrialRecord(number, {"x": number / 9}, state, history=history, progress=history[-1].progress)


@pytest.mark.parametrize("pruner", ["median", "halving"])
def test_at_zero_a_pruner_goes_by_the_loss_and_any_real_score_beats_a_flat_one(pruner):
    spec = spec_of(metric="solved", direction="maximize", pruner=pruner)
    others = [solving((0, loss), (0, loss), (0.2, 1), (0.4, 1), number=n) for n, loss in enumerate((2, 2.1, 2.2, 2.3))]

    def reason(*point):
        return prune_reason(spec, solving(point, number=4, state="running"), others)

    assert reason(0, 1.9) is None and reason(0.1, 3) is None
    assert "solved was still 0 with an eval_loss of 3" in reason(0, 3)
    assert reason(0.01, 3), "one lucky answer is no score yet"
    assert others[0].history[0].scores["solved"] == 0


def regret(seed, gives_loss):
    """Returns how far the winner's loss is above the best. Nothing is solved until that is under a tenth."""
    task = made_up_task(seed, overfits=False)

    def scores(params, at):
        loss = task.curve(params)[AT.index(at)]
        solved = math.ceil(max(0, 1.1 - loss / task.best) * 100) / 25
        if gives_loss:
            return {"solved": solved, "eval_loss": loss}
        return {"solved": solved}

    spec = spec_of(task.space, seed, metric="solved", direction="maximize", budget=8)
    trials = study_of(spec, scores)
    assert replay.cost_of(trials) <= 8
    complete = (trial for trial in trials if trial.state == "complete")
    winner = max(complete, key=lambda trial: selected(spec, trial).scores["solved"])
    return min(task.curve(winner.params)) / task.best - 1


def test_auto_finds_a_better_winner_with_the_loss_than_by_the_flat_metric_alone():
    with_loss, without = (statistics.fmean(regret(seed, gives) for seed in range(4)) for gives in (True, False))
    assert with_loss < without / 2 and with_loss < 0.02
