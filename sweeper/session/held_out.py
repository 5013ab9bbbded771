"""Scores a study's winner, and its untuned model, on the test set. Nothing is ever chosen by the result."""

from pathlib import Path

from filelock import FileLock

from sweeper.data.prepared import Prepared
from sweeper.driver.kinds import Setup
from sweeper.driver.tools import run_tool
from sweeper.protocol.examples import Scored
from sweeper.protocol.messages import ScoringTask
from sweeper.results import pairing
from sweeper.results.held_out import objective_on_test
from sweeper.spec.settings import Spec
from sweeper.store.records import HeldOutScores, StudyRecord, TrialRecord
from sweeper.store.studies import StudyStore
from sweeper.wording import Say


def score_on_test(store: StudyStore, setup: Setup, trial: TrialRecord, weights: Path, say: Say) -> HeldOutScores | None:
    """Returns the scores of a trial's weights. Those that are stored and still hold are not computed again."""
    prepared = Prepared(setup.variants[trial.variant].data_path)
    with FileLock(_study_of(store).folder.lock):  # every driver of a study ends here
        study = _study_of(store)
        stored = study.test
        test = prepared.read_summary().test
        if test is None:
            if stored:
                _save(store, None)
            return None
        assert test.digest is not None
        relative_weights = str(weights.relative_to(study.folder.path))
        asked = (trial.number, relative_weights, test.digest, study.scored_with)
        if stored and (stored.trial, stored.weights, stored.digest, stored.scored_with) == asked:
            return stored
        _save(store, None)  # they may be of another test set, and the new ones may never come
        say(f"Scoring trial {trial.number} and the untuned model on {test.examples:,} test examples.")
        tuned = run_tool(setup, trial.variant, ScoringTask(weights=str(weights), split="test")).scored()
        untuned = run_tool(setup, trial.variant, ScoringTask(weights=None, split="test")).scored()
        scores = HeldOutScores(
            trial=trial.number,
            weights=relative_weights,
            digest=test.digest,
            scored_with=study.scored_with,
            examples=len(prompt_groups(setup.spec, prepared)),
            metrics=tuned.finite_scores(),
            baseline=untuned.finite_scores(),
            gain_interval=gain_interval(setup.spec, prepared, before=untuned, after=tuned),
        )
        _save(store, scores)
    return scores


def _study_of(store: StudyStore) -> StudyRecord:
    with store.read() as reader:
        return reader.study


def _save(store: StudyStore, scores: HeldOutScores | None) -> None:
    with store.change() as change:
        change.study.test = scores
        change.save_study()


def gain_interval(spec: Spec, prepared: Prepared, *, before: Scored, after: Scored) -> list[float] | None:
    """Returns an interval for one model's gain over another on the test set, if their scores can be paired."""
    if None in before.finite_scores().values() or None in after.finite_scores().values():
        return None
    objective = objective_on_test(spec)
    targets = prepared.split("test").targets.tolist()
    groups = prompt_groups(spec, prepared)
    comparison = pairing.paired(objective, spec, [before.examples, after.examples], [targets, targets], groups)
    if not comparison:
        return None
    return pairing.in_its_unit(comparison.gain_interval, objective.metric, before.scores[objective.metric])


def prompt_groups(spec: Spec, prepared: Prepared) -> list[int]:
    """Returns a number for each example that the objective is measured on. Those of one prompt share theirs."""
    if objective_on_test(spec).metric in spec.measures_of("answers"):
        return [question.group for question in prepared.questions("test", spec.most_answers)]
    return list(prepared.split("test").keys().tolist())
