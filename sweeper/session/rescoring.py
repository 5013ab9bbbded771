"""Brings the stored scores in line with the metrics as they now are, from the stored answers. No model is needed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sweeper.driver.claims import Claims
from sweeper.driver.kinds.built_in import BuiltInSetup
from sweeper.errors import InputError, ScorerChanged
from sweeper.metrics.scoring import Scoring, value_of, with_rows
from sweeper.protocol.examples import Examples
from sweeper.protocol.history import HistoryPoint
from sweeper.search.trials import selected
from sweeper.spec.settings import Measure, Spec
from sweeper.store import leases
from sweeper.store.records import Confirmation, Point
from sweeper.store.schema import SAMPLES
from sweeper.store.studies import StudyChange, StudyStore, find_study
from sweeper.tracking.wandb.files import WandbFolder
from sweeper.wording import Say


@dataclass
class _Evaluation:
    store: StudyStore  # the study's, or that of its confirming runs
    number: int
    variant: str
    place: int
    values: dict[str, Any]
    examples: Examples
    changes: dict[str, float | None] = field(default_factory=dict)  # None takes a score away

    def set(self, name: str, measure: Measure, rows: list[Any] | None) -> None:
        self.examples = with_rows(self.examples, name, measure, rows)
        self.changes[name] = value_of(measure.kind, rows) if rows else None


def rescore(
    store: StudyStore,
    spec: Spec,
    workdir: Path,
    fingerprints: Mapping[str, str],
    say: Say,
    answers: int | None = None,
    everything: bool = False,
) -> dict[str, dict[str, int]]:
    """Only evaluations with so many `answers` get a score; by default, those with the most. Returns what was done.

    All is computed before anything is stored, so a scorer that fails leaves the old scores whole.
    """
    with store.read() as reader:
        study = reader.study
        questions = {variant.key: reader.questions(variant.key) for variant in study.variants}
        is_running = bool(leases.living(reader.drivers(), reader.now()))
    stale = {name for name in fingerprints if everything or study.scored_with.get(name) != fingerprints[name]}
    stores = [*filter(None, [find_study(store.database, f"{store.name}/confirm")]), store]
    if not fingerprints or (is_running and not stale):
        return {}
    for each_store in stores if stale else ():
        _settle_orphans(each_store, spec, workdir, min(stale))
    evaluations = [evaluation for each in stores for evaluation in _evaluations(each)]
    count = answers or max((len(each.examples.answers) for each in evaluations), default=0)
    done = {}
    for name in fingerprints:
        measure = spec.measures[name]
        able = [each for each in evaluations if measure.needs == "answers" and 0 < count <= len(each.examples.answers)]
        due = [each for each in able if name in stale or len(each.examples.rows(name) or ()) != count]
        lost = _unscorable(evaluations, able, name, name in stale)
        if name == spec.sweep.metric and any(each.number >= 0 for each in lost):
            raise InputError(
                f"metrics.{name} has changed, and what is stored of {study.name} cannot give its trials the new "
                "score. Change it back, or start another study with --set study=NAME."
            )
        if due:
            say(f"Scoring {name} on {len(due)} stored evaluations, with {count} answers each.")
        for key in {each.variant for each in due}:
            own = [each for each in due if each.variant == key]
            runs = [each.examples.answers[:count] for each in own]
            scoring = Scoring(questions[key], workdir, study_folder=spec.folder)
            scores, fingerprint = scoring.rows(name, measure, runs)
            if fingerprint != fingerprints[name]:
                raise ScorerChanged(
                    f"The scorer {measure.scorer} of metrics.{name} changed while the stored answers were being "
                    "scored, so no score was replaced. Run the same command again."
                )
            for each, rows in zip(own, scores, strict=True):
                each.set(name, measure, rows)
        for each in lost:
            each.set(name, measure, None)
        if lost:
            say(f"{len(lost)} earlier values of {name} would not be comparable with new ones, and are left empty.")
        done[name] = {"evaluations": len(due), "answers": count * bool(able)}
    _store(stores, [each for each in evaluations if each.changes], fingerprints, say)
    return done


def _unscorable(
    evaluations: Sequence[_Evaluation], able: Sequence[_Evaluation], name: str, stale: bool
) -> list[_Evaluation]:
    """Those whose score is outdated, or rests on fewer answers than the others', and cannot be computed again."""
    can = {(each.store.uid, each.number, each.values["progress"]) for each in able}
    cannot = (each for each in evaluations if (each.store.uid, each.number, each.values["progress"]) not in can)
    return [each for each in cannot if (stale and name in each.values) or name in each.examples.scores]


def _settle_orphans(store: StudyStore, spec: Spec, workdir: Path, metric: str) -> None:
    """A dead driver's trials may have reported old scores that nobody has stored yet."""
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
    with store.read() as reader:
        trials = reader.trials()
        chosen = {trial.number: trial.selected_at for trial in trials if trial.state == "complete"}
        owners = {variant.baseline_number: variant.key for variant in reader.study.variants if variant.baseline}
        return [
            _Evaluation(store, number, variant, place, point.values, point.examples or Examples())
            for number, variant in (owners | {trial.number: trial.variant for trial in trials}).items()
            for place, point in reader.evaluations(number).items()
            if place != SAMPLES or point.values["progress"] == chosen.get(number)
        ]


def _changed(values: Mapping[str, Any], changes: Mapping[str, float | None]) -> dict[str, Any]:
    return {name: value for name, value in {**values, **changes}.items() if changes.get(name, 0) is not None}


def _store(stores: Sequence[StudyStore], changed: list[_Evaluation], fingerprints: Mapping[str, str], say: Say) -> None:
    """The study itself comes last, with the fingerprints: after a kill before that, all is done again."""
    for store in stores:
        with store.change() as change:
            study, own = change.study, [each for each in changed if each.store is store]
            _apply(change, own)
            study.scored_with |= fingerprints
            if study.confirmation:
                study.confirmation = _confirmation(study.confirmation, study.spec, changed, say)
            if own:
                WandbFolder(study.folder.wandb).forget()
            change.save_study()


def _confirmation(result: Confirmation, spec: Spec, changed: list[_Evaluation], say: Say) -> Confirmation | None:
    names = {name for each in changed for name in each.changes}
    if spec.sweep.metric in names:
        say("The finalists were confirmed on the old scores. Run sweeper confirm again: its runs are kept.")
        return None
    if names and result.test:
        return replace(result, test=_changed(result.test, dict.fromkeys(names)))
    return result


def _apply(change: StudyChange, evaluations: Sequence[_Evaluation]) -> None:
    study, trials, spec = change.study, change.trials(), change.study.spec
    for each in evaluations:
        values = each.values if each.place == SAMPLES else _changed(each.values, each.changes)
        change.save_point(each.number, each.place, Point(values, each.examples))
        if each.number < 0:
            variant = study.variant(each.variant)
            variant.baseline = _changed(variant.baseline or {}, each.changes)
            continue
        history = trials[each.number].history
        for index, point in enumerate(history):
            if point.progress == each.values["progress"]:
                history[index] = HistoryPoint(point.progress, _changed(point.scores, each.changes))
    touched = [trials[number] for number in sorted({each.number for each in evaluations if each.number >= 0})]
    for trial in touched:
        # A complete trial keeps its evaluation, for only those weights exist.
        kept = (point for point in trial.history if trial.state == "complete" and point.progress == trial.selected_at)
        best = selected(spec, trial, study.variant(trial.variant).baseline)
        if trial.value is not None and (counted := next(kept, best)):
            trial.value = counted.scores[spec.sweep.metric]
            trial.selected_at = counted.progress
        change.save(trial)
    if touched and any(own.metric in each.changes for each in evaluations for own in spec.objectives):
        change.replace_trials(trials)
    change.save_constraints(trials)
