"""Scores a final model on the test set, beside the trial whose recipe it has and their untuned model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.data.prepared import Prepared
from sweeper.driver.kinds import Setup
from sweeper.driver.tools import run_tool
from sweeper.protocol.examples import Scored
from sweeper.protocol.messages import ScoringTask
from sweeper.results import held_out
from sweeper.session.held_out import gain_interval, prompt_groups
from sweeper.spec.settings import Spec
from sweeper.wording import Say, paired_gain_text


@dataclass(frozen=True, kw_only=True)
class FinalTest:
    examples: int
    final: Scored
    untuned: Scored
    winner: Scored | None  # None if its weights were not kept
    gain_interval: list[float] | None  # of the final model, over the untuned one
    interval_over_winner: list[float] | None

    def gain_lines(self, spec: Spec) -> list[str]:
        scores = self.final.finite_scores()
        lines = held_out.gain_over_untuned(spec, scores, self.untuned.finite_scores(), self.gain_interval)
        if self.winner is None:
            return lines
        gain = held_out.gain_on_test(spec, before=self.winner.finite_scores(), after=scores)
        if gain is not None:
            metric = held_out.objective_on_test(spec).metric
            lines.append(f"Against the trial itself: {paired_gain_text(gain, metric, self.interval_over_winner)}.")
        return lines

    def to_json(self, spec: Spec) -> dict[str, Any]:
        return {
            "examples": self.examples,
            "metrics": self.final.finite_scores(),
            "baseline": self.untuned.finite_scores(),
            "gain_interval": self.gain_interval,
            "winner": self.winner.finite_scores() if self.winner else None,
            "gain_interval_over_winner": self.interval_over_winner,
            "summary": [f"{held_out.heading(self.examples)}:", *self.gain_lines(spec)],
        }


def score(setup: Setup, variant: str, *, final: Path, winner: str | None, say: Say) -> FinalTest | None:
    """Scores those weights, if the variant with that key has a test set."""
    prepared = Prepared(setup.variants[variant].data_path)
    test = prepared.read_summary().test
    if test is None:
        return None

    def scored(whose: str, weights: str | None) -> Scored:
        say(f"Scoring {whose} on {test.examples:,} test examples.")
        task = ScoringTask(weights=weights, split="test", with_answers=weights == str(final))
        return run_tool(setup, variant, task, say=say).scored()

    of_final = scored("the final model", str(final))
    of_untuned = scored("the untuned model", None)
    of_winner = None
    interval_over_winner = None
    if winner:
        of_winner = scored("the winner", winner)
        interval_over_winner = gain_interval(setup.spec, prepared, before=of_winner, after=of_final)
    return FinalTest(
        examples=len(prompt_groups(setup.spec, prepared)),
        final=of_final,
        untuned=of_untuned,
        winner=of_winner,
        gain_interval=gain_interval(setup.spec, prepared, before=of_untuned, after=of_final),
        interval_over_winner=interval_over_winner,
    )
