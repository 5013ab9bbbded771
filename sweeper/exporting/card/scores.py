"""Writes a card's tables of scores. Each says which weights it is of, and what its examples were used for."""

from collections.abc import Mapping
from typing import Any

from sweeper.exporting.card.markdown import table
from sweeper.exporting.choice import Choice
from sweeper.exporting.interface import Exported, Served
from sweeper.results import held_out
from sweeper.session.final.test_set import FinalTest
from sweeper.store.views import held_out_scores
from sweeper.wording import score_rows


def sections(choice: Choice, exported: Exported) -> list[str]:
    trained = _trained_weights(choice, exported)
    parts = []
    if exported.served:
        parts += _served_scores(choice, exported.served, trained)
    if choice.final is None:
        return [*parts, *_test_scores(choice, trained), _eval_scores(choice, exported, trained)]
    if choice.final.test is None:
        return [*parts, "The study has no test set, so no rows are left on which this model could be scored fairly."]
    return [*parts, *_final_scores(choice, choice.final.test, trained)]


def served_heading(choice: Choice, served: Served) -> str:
    count = len(served.scored.examples.losses)
    if served.split == "test":
        return f"In llama-server, on {count:,} test examples"
    if choice.final:
        return f"In llama-server, on {count:,} examples that it was trained on"
    return f"In llama-server, on {count:,} eval examples"


def served_remarks(served: Served) -> list[str]:
    """Returns what the check found besides the scores."""
    lines = [f"Of {served.prompts:,} prompts, {served.same_prompts:,} have the very tokens of training there."]
    if asked := len(served.questions):
        stopped = asked - len(served.scored.examples.cut)
        lines.append(
            f"Of {asked:,} answers, {stopped:,} stop within the study's limit, and {served.same_answers:,} are the "
            "same as before the conversion."
        )
    return lines


def _trained_weights(choice: Choice, exported: Exported) -> str:
    """Names the weights as they were trained, where the export holds them in another form."""
    if exported.served:
        return "before the conversion" if choice.final else f"trial {choice.trial.number}"
    if exported.merged:
        return "its adapter before merging"
    return "this model"


def _scores_table(heading: str, columns: Mapping[str, Mapping[str, Any]]) -> str:
    return table([heading, *columns], score_rows(columns))


def _served_scores(choice: Choice, served: Served, trained: str) -> list[str]:
    columns = {"this file": served.scored.scores, trained: served.tuned.scores, "untuned": served.untuned}
    return [_scores_table(served_heading(choice, served), columns), " ".join(served_remarks(served))]


def _test_scores(choice: Choice, trained: str) -> list[str]:
    test = held_out_scores(choice.variant.study, choice.trial.number)
    if test is None:
        return []
    scores = _scores_table(held_out.heading(test.examples), {trained: test.metrics, "untuned": test.baseline})
    return [scores, *held_out.gain_lines(choice.variant.spec, test)]


def _final_scores(choice: Choice, test: FinalTest, trained: str) -> list[str]:
    columns = {trained: test.final.scores}
    if test.winner:
        columns[f"trial {choice.trial.number}, on fewer rows"] = test.winner.scores
    columns["untuned"] = test.untuned.scores
    return [_scores_table(held_out.heading(test.examples), columns), *test.gain_lines(choice.variant.spec)]


def _eval_scores(choice: Choice, exported: Exported, trained: str) -> str:
    columns = {trained: choice.scored.scores, "untuned": choice.variant.baseline or {}}
    if exported.merged and not exported.served:
        columns = {"this model": exported.merged.scored.scores, **columns}
    return _scores_table("On the eval set, which was used for choosing", columns)
