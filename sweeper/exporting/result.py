"""Says what was exported, as `export --json` and `final --json` print it."""

from pathlib import Path
from typing import Any

from sweeper.exporting.card.scores import served_heading, served_remarks
from sweeper.exporting.choice import Choice
from sweeper.exporting.interface import Exported, Options, Served
from sweeper.exporting.serving import next_command

SHOWN_ANSWERS = 3
_TRAINED_ON_EVAL = "It was trained on the eval rows, so its scores there only show whether the export changed it."


def result_of(choice: Choice, exported: Exported, folder: Path, options: Options) -> dict[str, Any]:
    metric = choice.variant.spec.sweep.metric
    server = options.llama_cpp.server if options.llama_cpp else None
    result = {
        "folder": str(folder),
        "trial": choice.trial.number,
        "eval_loss": choice.scored.scores.get("eval_loss"),
        "merged_eval_loss": None,
        "metric": metric,
        "value": choice.scored.scores[metric],
        "merged_value": None,
        "merged_into": None,
        "merged_dtype": None,
        "gguf": None,
        "notes": exported.notes,
        "samples": _samples(choice, exported),
        "next": next_command(choice, exported, folder, server),
    }
    if merged := exported.merged:
        result["merged_eval_loss"] = merged.scored.scores.get("eval_loss")
        result["merged_value"] = merged.scored.scores[metric]
        result["merged_into"] = merged.base
        result["merged_dtype"] = merged.dtype
    if exported.served:
        result["gguf"] = _gguf(choice, exported.served, folder)
    if final := choice.final:
        result["examples"] = final.tokens.read_summary().train.examples
        result["test"] = final.test.to_json(choice.variant.spec) if final.test else None
        result["notes"] = [_TRAINED_ON_EVAL, *exported.notes]
    return result


def _gguf(choice: Choice, served: Served, folder: Path) -> dict[str, Any]:
    return {
        "file": str(folder / served.file),
        "quantization": served.quantization,
        "split": served.split,
        "examples": len(served.scored.examples.losses),
        "metrics": served.scored.finite_scores(),
        "before": served.tuned.finite_scores(),
        "untuned": served.untuned,
        "prompts": served.prompts,
        "same_prompts": served.same_prompts,
        "answers": len(served.questions),
        "same_answers": served.same_answers,
        "cut_answers": len(served.scored.examples.cut),
        "summary": [f"{served_heading(choice, served)}:", *served_remarks(served)],
    }


def _samples(choice: Choice, exported: Exported) -> list[dict[str, Any]]:
    """Returns the first few answers of the weights that were written."""
    with choice.store.read() as reader:
        questions = reader.questions(choice.variant.key)
    answers = choice.scored.examples.answers
    if exported.served:
        questions = exported.served.questions
        answers = exported.served.scored.examples.answers
    elif exported.merged:
        answers = exported.merged.scored.examples.answers
    return [
        {"prompt": question.prompt, "reference": question.reference, "output": answer}
        for question, answer in zip(questions[:SHOWN_ANSWERS], answers, strict=False)
    ]
