"""What is said of the trials beside the winner."""

from sweeper.protocol.history import HistoryPoint
from sweeper.results.alternatives import limit_warnings
from sweeper.results.sentences import front_lines
from sweeper.spec import load_spec
from sweeper.store.records import StudyRecord, TrialRecord


def study_with(**sweep):
    settings = load_spec({"command": ["python"], "sweep": sweep}).model_dump(mode="json")
    return StudyRecord("demo", "uid", settings, ".", 0, {}, 0)


def complete(number, eval_loss, size):
    history = [HistoryPoint(1.0, {"eval_loss": eval_loss, "size": size})]
    return TrialRecord(number, {}, "complete", history=history, value=eval_loss, selected_at=1.0, progress=1.0)


def test_the_best_three_trials_past_a_limit_are_explained_and_the_other_better_ones_named():
    study = study_with(limits={"size": {"max": 10}})
    winner = complete(0, eval_loss=1.0, size=5)
    too_large = [complete(number, loss, size=20) for number, loss in enumerate((0.5, 0.1, 0.4, 0.2, 0.3, 2.0), 1)]
    *explained, others = limit_warnings(study, [winner, *too_large], winner)
    assert [line.partition(", but cannot win: its size of 20")[0] for line in explained] == [
        "Trial 2 has a better eval_loss, 0.1000",
        "Trial 4 has a better eval_loss, 0.2000",
        "Trial 5 has a better eval_loss, 0.3000",
    ]
    assert others == "The same goes for trials 3, 1."


def test_the_pareto_front_is_listed_only_for_several_objectives():
    front = [complete(0, eval_loss=1.0, size=5), complete(1, eval_loss=2.0, size=3)]
    assert front_lines(study_with(), front) == []
    assert front_lines(study_with(other_metrics={"size": "minimize"}), front) == [
        "No other trial is as good on all of eval_loss, size as trials 0, 1:",
        "  trial 0: eval_loss 1.0000, size 5.0000",
        "  trial 1: eval_loss 2.0000, size 3.0000",
    ]
