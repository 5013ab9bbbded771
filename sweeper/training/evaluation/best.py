"""Keeps the weights of the evaluation that would be the trial's result."""

import math
from collections.abc import Mapping
from typing import Any

from sweeper.protocol.messages import Finished
from sweeper.spec.limits import Rank, rank_within
from sweeper.spec.objectives import REGRESSION
from sweeper.training.modeling import chaining, label_units, saving
from sweeper.training.reporting import Reporter
from sweeper.training.trial import Trial


class BestWeights:
    """Every rank must make each call. Only rank 0 holds or writes weights."""

    def __init__(self, trial: Trial, reporter: Reporter) -> None:
        self.trial = trial
        self.reporter = reporter
        self.untuned_scores = trial.request.untuned  # for the limits that are a change from them
        # Most trials are pruned or improve again, so adapters wait in host memory until someone needs them.
        self.can_hold = not (trial.settings.trains_base or trial.settings.strategy.is_sharded)
        self.held: saving.Snapshot | None = None
        self.named_by_checkpoint = trial.state.best_weights
        self.step: int | None = None
        self.rank: Rank | None = None
        if trial.state.best_weights:
            self.step = trial.folder.step_of(trial.state.best_weights)
            self.rank = self._stored_rank(self.step)

    @property
    def samples_at_the_end(self) -> bool:
        """Whether the sample answers wait until the trial is complete, when its best weights are brought back."""
        return self.trial.evaluator.answers_are_only_samples and self.can_hold

    def _rank(self, scores: Mapping[str, Any]) -> Rank:
        settings = self.trial.settings
        return rank_within(settings.objective, settings.sweep.limits, scores, self.untuned_scores)

    def _stored_rank(self, step: int) -> Rank:
        """Goes by the stored history, since a scorer or a limit may have changed while the trial waited."""
        progress = self.trial.schedule.progress(step)
        for point in self.trial.request.history or ():
            if point.progress == progress:
                return self._rank(point.scores)
        return False, self.trial.state.best_cost or 0.0, math.inf

    def consider(self, scores: Mapping[str, float]) -> None:
        """Keeps the present weights if `sweep.select` prefers them to those that are kept."""
        trial = self.trial
        rank = self._rank(scores)
        if not self._is_selected(rank):
            return
        self.rank = rank
        self.step = trial.state.step
        self.held = None
        trial.state.best_cost = rank[1]
        if self.can_hold and not trial.is_at_last_step():
            self.held = saving.Snapshot(trial.engine.model if trial.ranks.is_first else None)
        else:
            self._write()
        if trial.evaluator.answers_are_only_samples and not self.can_hold:  # they cannot be brought back later
            self.reporter.samples(trial.progress)

    def _is_selected(self, rank: Rank) -> bool:
        if self.trial.settings.sweep.select == "last":
            return self.trial.is_at_last_step()
        return self.rank is None or rank < self.rank

    def write_held_weights(self) -> None:
        if self.held is not None:
            with self.held.in_place():
                self._write()
            self.held = None

    def note_checkpoint(self) -> None:
        """Removes the weights that only the checkpoint before the newest one named."""
        best_weights = self.trial.state.best_weights
        if self.named_by_checkpoint != best_weights:
            self._remove(self.named_by_checkpoint)
        self.named_by_checkpoint = best_weights

    def finish(self) -> Finished:
        """Completes the trial with its best weights."""
        trial = self.trial
        self.write_held_weights()
        if self.step is None:
            return Finished("complete")
        progress = trial.schedule.progress(self.step)
        if self.samples_at_the_end:
            if self.step != trial.state.step:
                self._bring_back()
            self.reporter.samples(progress)
        return Finished("complete", weights=trial.state.best_weights, selected_at=progress)

    def _bring_back(self) -> None:
        trial = self.trial
        folder = trial.folder.trial.path / str(trial.state.best_weights)
        if trial.worker.earlier_adapter:
            chaining.load_new_part(trial.engine.model, folder)
        else:
            saving.load_adapter(trial.engine.model, folder)

    def _write(self) -> None:
        """Writes the model's present weights as those of the best step."""
        trial = self.trial
        assert self.step is not None
        partial = trial.folder.scratch / "weights"
        final = trial.folder.weights(self.step)
        trial.engine.save_weights(partial)
        with trial.ranks.first_alone() as is_first:
            if is_first:
                trial.worker.tokenizer.save_pretrained(partial)
                if trial.settings.task is REGRESSION:
                    label_units.restore_in(partial, trial.engine.model.label_units)
                saving.check_whole(partial, trial.trainable_parameters)
                if trial.worker.earlier_adapter and not trial.settings.trains_base:
                    trial.worker.earlier_adapter.join(partial)
                saving.publish(partial, final)
        superseded = trial.state.best_weights
        trial.state.best_weights = str(final.relative_to(trial.folder.trial.path))
        if superseded != self.named_by_checkpoint:
            self._remove(superseded)

    def _remove(self, weights: str | None) -> None:
        if self.trial.ranks.is_first:
            saving.remove(self.trial.folder, weights)
