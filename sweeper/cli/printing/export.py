"""Prints what was exported."""

from typing import Any

from sweeper.cli.printing.answers import print_answers
from sweeper.cli.printing.output import print_scores, say


def print_export(exported: dict[str, Any]) -> None:
    if "examples" in exported:
        trained = f"trained on {exported['examples']:,} examples"
        say(f"Exported the recipe of trial {exported['trial']}, {trained}, to {exported['folder']}")
    else:
        say(f"Exported trial {exported['trial']} to {exported['folder']}")
    for note in exported["notes"]:
        say(f"  {note}")
    if exported["merged_into"]:
        say(f"  Merged into the {exported['merged_into']} base model.")
        if exported["metric"] != "eval_loss":
            _print_merged_score(exported["metric"], before=exported["value"], after=exported["merged_value"])
        if exported["eval_loss"] is not None:
            _print_merged_score("eval_loss", before=exported["eval_loss"], after=exported["merged_eval_loss"])
    if exported["pushed_to"]:
        say(f"  Uploaded to {exported['pushed_to']}")
    for sample in exported["samples"]:
        print_answers(sample, scores={})
    if exported["gguf"]:
        _print_gguf(exported["gguf"])
    if "test" in exported:
        _print_test(exported["test"], exported["trial"])
    say(f"\nNext: {exported['next']}")


def _print_merged_score(metric: str, *, before: float, after: float) -> None:
    say(f"  {metric} {before:.4f} before merging, {after:.4f} after")


def _print_gguf(gguf: dict[str, Any]) -> None:
    heading, *remarks = gguf["summary"]
    say(f"\n{heading}")
    print_scores({gguf["quantization"]: gguf["metrics"], "before": gguf["before"], "untuned": gguf["untuned"]})
    for line in remarks:
        say(line)


def _print_test(test: dict[str, Any] | None, trial: int) -> None:
    if test is None:
        say("\nThe study has no test set, so no rows are left on which this model could be scored fairly.")
        return
    heading, *gains = test["summary"]
    say(f"\n{heading}")
    print_scores({"final": test["metrics"], f"trial {trial}": test["winner"] or {}, "untuned": test["baseline"]})
    for line in gains:
        say(line)
