"""Brings the stored scores in line with the metrics as they now are, from the stored answers. No model is needed."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sweeper.driver.claims import Claims
from sweeper.driver.kinds.built_in import BuiltInSetup
from sweeper.errors import InputError, ScorerChanged
from sweeper.metrics.scorers import subject_of
from sweeper.metrics.scoring import Scoring, has_scores, value_of, with_rows
from sweeper.protocol.examples import Examples, Question
from sweeper.protocol.folders import FINAL_PREFIX
from sweeper.protocol.history import HistoryPoint
from sweeper.protocol.keys import Keyed
from sweeper.search.trials import selected
from sweeper.spec.settings import Measure, Spec
from sweeper.store import leases
from sweeper.store.records import Confirmation, Point, StudyRecord, TrialRecord
from sweeper.store.schema import SAMPLES
from sweeper.store.studies import StudyChange, StudyStore, list_studies
from sweeper.tracking.wandb.files import WandbFolder
from sweeper.wording import Say


@dataclass(frozen=True)
class Rescored(Keyed, keys="evaluations answers"):
    """Counts what was scored again for one metric."""

    evaluations: int
    answers: int  # of each evaluation


@dataclass
class _Evaluation:
    """Holds one stored evaluation of a trial or an untuned model, and the changes to its scores."""

    store: StudyStore  # the study's, or that of a child study
    number: int
    variant: str
    place: int
    values: dict[str, Any]
    examples: Examples
    changes: dict[str, float | None] = field(default_factory=dict)  # None takes a score away

    @property
    def is_untuned(self) -> bool:
        return self.number < 0

    @property
    def moment(self) -> tuple[str, int, float]:
        """Returns whose evaluation it is, and when. A trial's samples share this with its selected evaluation."""
        return self.store.uid, self.number, self.values["progress"]

    def set_scores(self, name: str, measure: Measure, rows: list[Any] | None) -> None:
        self.examples = with_rows(self.examples, name, measure, rows)
        self.changes[name] = value_of(measure.kind, rows) if rows and has_scores(rows) else None


def rescore(
    store: StudyStore,
    spec: Spec,
    workdir: Path,
    fingerprints: Mapping[str, str],
    say: Say,
    *,
    answers: int | None = None,
    everything: bool = False,
) -> dict[str, Rescored]:
    """Scores the stored answers by each metric that is new or has changed, and returns what was done for each.

    Only evaluations with so many `answers` get a score; by default, those with the most. All is computed before
    anything is stored, so a scorer that fails leaves the old scores whole.
    """
    with store.read() as reader:
        study = reader.study
        questions = {variant.key: reader.questions(variant.key) for variant in study.variants}
        is_running = bool(leases.living(reader.drivers(), reader.now()))
    stale = set(fingerprints) if everything else _changed_since_scoring(study, spec, fingerprints, questions)
    if not fingerprints or (is_running and not stale):
        return {}
    stores = _with_child_studies(store)
    evaluations = _all_evaluations(stores, spec, workdir, stale)
    rescorer = _Rescorer(
        study_name=study.name,
        spec=spec,
        workdir=workdir,
        questions=questions,
        evaluations=evaluations,
        answer_count=answers or _most_answers(evaluations),
        say=say,
    )
    done = {name: rescorer.update(name, fingerprints[name], is_stale=name in stale) for name in fingerprints}
    _store(stores, evaluations, fingerprints, say)
    return done


def _changed_since_scoring(
    study: StudyRecord, spec: Spec, fingerprints: Mapping[str, str], questions: Mapping[str, Sequence[Question]]
) -> set[str]:
    """Returns the metrics that are new, or that would now give other scores."""
    changed = {name for name in fingerprints if study.scored_with.get(name) != fingerprints[name]}
    if not any(question.other_references for asked in questions.values() for question in asked):
        return changed
    # A scorer's direction is not in its fingerprint, and decides which of a row's right answers counts.
    turned = _minimised_scorers(study.spec) ^ _minimised_scorers(spec)
    sums = {name for name, measure in spec.measures.items() if turned & measure.parts.keys()}
    return changed | (turned | sums).intersection(fingerprints)


def _minimised_scorers(spec: Spec) -> set[str]:
    return {name for name, measure in spec.measures.items() if measure.function and measure.direction == "minimize"}


def _with_child_studies(store: StudyStore) -> list[StudyStore]:
    """Returns the stores of the study's confirming and final runs, and then the study's."""
    children = (f"{store.name}/confirm", f"{store.name}/{FINAL_PREFIX}")
    return [*(child for child in list_studies(store.database) if child.name.startswith(children)), store]


def _all_evaluations(stores: list[StudyStore], spec: Spec, workdir: Path, stale: set[str]) -> list[_Evaluation]:
    evaluations = []
    for store in stores:
        if stale:
            _settle_orphans(store, spec, workdir, min(stale))
        evaluations += _evaluations(store)
    return evaluations


def _most_answers(evaluations: list[_Evaluation]) -> int:
    return max((len(evaluation.examples.answers) for evaluation in evaluations), default=0)


@dataclass(frozen=True)
class _Rescorer:
    """Works out the new scores of a study's evaluations, one metric at a time. It stores nothing."""

    study_name: str
    spec: Spec
    workdir: Path
    questions: Mapping[str, Sequence[Question]]  # by variant
    evaluations: list[_Evaluation]
    answer_count: int  # on which every score rests
    say: Say

    @functools.cached_property
    def _scorings(self) -> dict[str, Scoring]:
        folder = self.spec.folder
        return {key: Scoring(asked, self.workdir, study_folder=folder) for key, asked in self.questions.items()}

    def update(self, name: str, fingerprint: str, *, is_stale: bool) -> Rescored:
        measure = self.spec.measures[name]
        scorable = self._scorable(measure)
        due = [evaluation for evaluation in scorable if is_stale or not self._has_all_scores(evaluation, name)]
        lost = self._lost(name, scorable, is_stale)
        self._refuse_to_lose_objective(name, lost)
        if due:
            self.say(f"Scoring {name} on {len(due)} stored evaluations, with {self.answer_count} answers each.")
            self._score(name, fingerprint, due)
        if due and is_stale and name in self.spec.train.rewards:
            self.say(f"  The trials so far were trained for {name} as it was. All are now ranked by it as it is.")
        for evaluation in lost:
            evaluation.set_scores(name, measure, None)
        if lost:
            self.say(f"{len(lost)} earlier values of {name} would not be comparable with new ones, and are left empty.")
        return Rescored(evaluations=len(due), answers=self.answer_count if scorable else 0)

    def _scorable(self, measure: Measure) -> list[_Evaluation]:
        """Returns the evaluations that have stored all that the metric needs."""
        if measure.needs != "answers" or not self.answer_count:
            return []
        return [evaluation for evaluation in self.evaluations if len(evaluation.examples.answers) >= self.answer_count]

    def _has_all_scores(self, evaluation: _Evaluation, name: str) -> bool:
        return len(evaluation.examples.rows(name) or ()) == self.answer_count

    def _lost(self, name: str, scorable: list[_Evaluation], is_stale: bool) -> list[_Evaluation]:
        """Returns those whose score is outdated, or rests on fewer answers, and cannot be computed again."""
        scorable_moments = {evaluation.moment for evaluation in scorable}
        lost = []
        for evaluation in self.evaluations:
            if evaluation.moment in scorable_moments:
                continue
            if (is_stale and name in evaluation.values) or name in evaluation.examples.scores:
                lost.append(evaluation)
        return lost

    def _refuse_to_lose_objective(self, name: str, lost: list[_Evaluation]) -> None:
        if name == self.spec.sweep.metric and not all(evaluation.is_untuned for evaluation in lost):
            raise InputError(
                f"metrics.{name} has changed, and what is stored of {self.study_name} cannot give its trials the new "
                "score. Change it back, or start another study with --set study=NAME."
            )

    def _score(self, name: str, fingerprint: str, due: list[_Evaluation]) -> None:
        measure = self.spec.measures[name]
        for key in {evaluation.variant for evaluation in due}:
            of_variant = [evaluation for evaluation in due if evaluation.variant == key]
            runs = [evaluation.examples.answers[: self.answer_count] for evaluation in of_variant]
            completions = [evaluation.examples.completions for evaluation in of_variant]
            scores, scored_with = self._scorings[key].rows(name, measure, runs, completions)
            if scored_with != fingerprint:
                raise ScorerChanged(
                    f"{subject_of(name, measure)} changed while the stored answers were being scored, so no score "
                    "was replaced. Run the same command again."
                )
            for evaluation, rows in zip(of_variant, scores, strict=True):
                evaluation.set_scores(name, measure, rows)


def _settle_orphans(store: StudyStore, spec: Spec, workdir: Path, metric: str) -> None:
    """Stores what a dead driver's trials have reported, since that may hold old scores."""
    with store.read() as reader:
        stored = reader.study.spec
        if leases.living(reader.drivers(), reader.now()):
            raise InputError(
                f"metrics.{metric} is new or has changed, and {spec.study} is running without that. Pause it first: "
                f"sweeper stop {spec.study}"
            )
    claims = Claims(store, BuiltInSetup(stored, workdir, []), lambda line: None)
    with claims.transaction() as change:
        claims.adopt_orphans(change, set())
    claims.leave()


def _evaluations(store: StudyStore) -> list[_Evaluation]:
    """Returns the evaluations of the untuned models and the trials. Samples count only if their weights were chosen."""
    evaluations = []
    with store.read() as reader:
        trials = reader.trials()
        chosen = {trial.number: trial.selected_at for trial in trials if trial.state == "complete"}
        variants = {variant.baseline_number: variant.key for variant in reader.study.variants if variant.baseline}
        variants |= {trial.number: trial.variant for trial in trials}
        for number, variant in variants.items():
            for place, point in reader.evaluations(number).items():
                if place == SAMPLES and point.values["progress"] != chosen.get(number):
                    continue
                examples = point.examples or Examples()
                evaluations.append(_Evaluation(store, number, variant, place, values=point.values, examples=examples))
    return evaluations


def _changed(values: Mapping[str, Any], changes: Mapping[str, float | None]) -> dict[str, Any]:
    """Returns the values with these changes, of which None takes a value away."""
    changed = dict(values)
    for name, value in changes.items():
        if value is None:
            changed.pop(name, None)
        else:
            changed[name] = value
    return changed


def _store(
    stores: Sequence[StudyStore], evaluations: list[_Evaluation], fingerprints: Mapping[str, str], say: Say
) -> None:
    """Stores the new scores. The study comes last, with its fingerprints: after a kill before that, all is redone."""
    changed = [evaluation for evaluation in evaluations if evaluation.changes]
    for store in stores:
        of_store = [evaluation for evaluation in changed if evaluation.store is store]
        with store.change() as change:
            study = change.study
            _apply(change, of_store)
            study.scored_with |= fingerprints
            if study.confirmation:
                study.confirmation = _confirmation(study.confirmation, study.spec, changed, say)
            if of_store:
                WandbFolder(study.folder.wandb).forget()
            change.save_study()


def _changed_metrics(evaluations: Sequence[_Evaluation]) -> set[str]:
    names: set[str] = set()
    for evaluation in evaluations:
        names.update(evaluation.changes)
    return names


def _confirmation(result: Confirmation, spec: Spec, changed: list[_Evaluation], say: Say) -> Confirmation | None:
    """Returns what still holds of the result of `confirm`."""
    names = _changed_metrics(changed)
    if spec.sweep.metric in names:
        say("The finalists were confirmed on the old scores. Run sweeper confirm again: its runs are kept.")
        return None
    if names and result.test:
        return replace(result, test=_changed(result.test, dict.fromkeys(names)))
    return result


def _apply(change: StudyChange, evaluations: Sequence[_Evaluation]) -> None:
    """Writes the changed scores into the points, the baselines, the trials and Optuna's copy of them."""
    study = change.study
    spec = study.spec
    trials = change.trials()
    touched = set()
    for evaluation in evaluations:
        _save_point(change, evaluation)
        if evaluation.is_untuned:
            variant = study.variant(evaluation.variant)
            variant.baseline = _changed(variant.baseline or {}, evaluation.changes)
        else:
            _update_history(trials[evaluation.number], evaluation)
            touched.add(evaluation.number)
    for number in sorted(touched):
        trial = trials[number]
        _update_value(spec, trial, study.variant(trial.variant).baseline)
        change.save(trial)
    objectives = {objective.metric for objective in spec.objectives}
    if touched and objectives & _changed_metrics(evaluations):
        change.replace_trials(trials)
    change.save_constraints(trials)


def _save_point(change: StudyChange, evaluation: _Evaluation) -> None:
    values = evaluation.values
    if evaluation.place != SAMPLES:
        values = _changed(values, evaluation.changes)
    change.save_point(evaluation.number, evaluation.place, Point(values, evaluation.examples))


def _update_history(trial: TrialRecord, evaluation: _Evaluation) -> None:
    for index, point in enumerate(trial.history):
        if point.progress == evaluation.values["progress"]:
            trial.history[index] = HistoryPoint(point.progress, _changed(point.scores, evaluation.changes))


def _update_value(spec: Spec, trial: TrialRecord, baseline: dict[str, float] | None) -> None:
    """Takes the trial's value from its new history. A complete one keeps its evaluation: only those weights exist."""
    if trial.value is None:
        return
    counted = selected(spec, trial, baseline)
    if trial.state == "complete":
        counted = next((point for point in trial.history if point.progress == trial.selected_at), counted)
    if counted:
        trial.value = counted.scores[spec.sweep.metric]
        trial.selected_at = counted.progress
