"""Which of the stored trials can win, and in what order."""

from sweeper.protocol.history import HistoryPoint
from sweeper.spec.variants import PLAIN_KEY
from sweeper.store import views
from sweeper.store.records import StudyRecord, TrialRecord
from tests.support.search import spec_of


def study_with(**sweep):
    return StudyRecord("demo", "uid", spec_of(**sweep).model_dump(mode="json"), ".", 9, {}, 0)


def ended(number, loss, state="complete", variant=PLAIN_KEY, **scores):
    history = [HistoryPoint(1.0, {"eval_loss": loss, **scores})]
    return TrialRecord(number, {}, state, value=loss, selected_at=1.0, history=history, variant=variant)


def test_only_a_complete_trial_wins_whatever_the_others_scored():
    others = [ended(number, 1, state) for number, state in enumerate(("pruned", "stopped", "failed", "paused"))]
    assert views.winner_of(study_with(), others) is None
    assert views.winner_of(study_with(), [*others, ended(4, 2)]).number == 4


def test_of_equal_trials_the_earliest_wins():
    trials = [ended(2, 1), ended(0, 2), ended(1, 1), ended(3, 1)]
    assert [trial.number for trial in views.contenders(study_with(), trials)] == [1, 2, 3, 0]


def test_a_variant_is_shown_at_its_best_within_the_limits_if_it_has_any_such_trial():
    study = study_with(limits={"size": {"max": 1}})
    trials = [
        ended(0, 1, variant="mixed", size=2),
        ended(1, 3, variant="mixed", size=1),
        ended(2, 2, variant="mixed", size=1),
        ended(3, 5, variant="large", size=2),
        ended(4, 4, variant="large", size=2),
    ]
    best = views.best_of_variants(study, trials)
    assert {variant: trial.number for variant, trial in best.items()} == {"mixed": 2, "large": 4}
