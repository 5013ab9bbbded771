"""Tables and summaries for people, JSON for programs."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from sweeper.wording import (
    duration_text,
    names_text,
    params_text,
    printable,
    score_text,
    size_text,
    spending_text,
    value_text,
)

if TYPE_CHECKING:
    from sweeper.api.study import Study
    from sweeper.spec.settings import Spec

_PROMPT_ENDS = 400  # characters that are shown of each end of a long prompt


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=1 if sys.stdout.isatty() else None, allow_nan=False))


def say(line: str) -> None:
    click.echo(printable(line))


def print_table(titles: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in [titles, *rows]]
    if not sys.stdout.isatty():  # one line for each row, for grep
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))
        return
    from rich import console, table, text

    shown = table.Table(box=None, pad_edge=False)
    for title in cells[0]:
        shown.add_column(text.Text(title), overflow="fold")
    for row in cells[1:]:
        shown.add_row(*map(text.Text, row))
    console.Console().print(shown)


def _other_metrics(spec: "Spec") -> list[str]:
    """`bits_per_byte` says no more than the loss, unless it is asked for."""
    own = (name for name in spec.train.task.metrics if name != "bits_per_byte")
    names = dict.fromkeys([*spec.sweep.other_metrics, *spec.sweep.limits, *own, *spec.metrics])
    return [name for name in names if name != spec.sweep.metric]


def print_trials(study: "Study") -> None:
    trials, rows, spec = study.trials(), [], study.spec
    others, names = _other_metrics(spec), list(dict.fromkeys(name for trial in trials for name in trial.params))
    for trial in trials:
        values = (value_text(trial.params.get(name, "-")) for name in names)
        note = (trial.past_limit or trial.reason or "").partition("\n")[0]
        start = (
            trial.number,
            "parked" if trial.parked else trial.state,
            score_text(trial.value),
            f"{trial.progress:.0%}",
        )
        scores = (score_text((vars(trial) | trial.metrics).get(name)) for name in others)
        rows.append([*start, *values, *scores, duration_text(trial.seconds), note])
    print_table(["trial", "state", spec.sweep.metric, "progress", *names, *others, "time", "note"], rows)


def print_answers(texts: dict[str, str | None], scores: dict[str, dict[str, float]]) -> None:
    """Every line of a text stands behind a bar, so that none can pass for a label or for sweeper's own words."""
    width = max(map(len, texts))
    say("")
    for label, text in texts.items():
        text = "(none stored)" if text is None else text.strip()
        if label == "prompt" and len(text) > 2 * _PROMPT_ENDS:
            text = f"{text[:_PROMPT_ENDS]} [...] {text[-_PROMPT_ENDS:]}"
        for index, line in enumerate(printable(text).splitlines() or [""]):
            say(f"{label * (not index):<{width}} | {line}")
        if own := scores.get(label):
            say(f"{'':<{width}}   ({', '.join(f'{name} {score_text(value)}' for name, value in own.items())})")


def print_best(study: "Study", as_json: bool = False, prefer: str | None = None) -> None:
    from sweeper.results import held_out
    from sweeper.results.alternatives import front_lines
    from sweeper.results.verdict import sentences

    best, verdict = study.best(prefer), study.verdict(prefer)
    if as_json:
        return print_json(best.to_dict() | verdict)
    say(f"Best: trial {best.number}  {params_text(best.params)}".rstrip())
    spec = study.spec
    names = list(dict.fromkeys([verdict["metric"], "eval_loss", "perplexity", *_other_metrics(spec)]))
    if not spec.kind.scores_examples and verdict["metric"] != "perplexity":  # its loss may not be one of tokens
        names.remove("perplexity")
    width = max(11, *map(len, names))
    if test := verdict["test"]:
        say(f"{held_out.heading(test)}:")
        _print_scores(names, test["metrics"], test["baseline"], width)
        for line in held_out.gain_lines(spec, test):
            say(line)
        say("On the eval set, which was used for choosing:")
    scores = best.metrics | {"eval_loss": best.eval_loss, "perplexity": best.perplexity, verdict["metric"]: best.value}
    _print_scores(names, scores, verdict["baseline"] or {}, width)
    if best.weights:
        say(f"  {'weights':<{width}} {best.weights}")
    if prefer:
        say(f"It is the best on {prefer} among the trials that are tied for the lead.")
    seen = study.snapshot()
    front = front_lines(seen.study, [seen.trials[number] for number in verdict["pareto"]])
    for line in [*sentences(seen.study.spec, verdict, best.eval_loss), *front, *verdict["warnings"]]:
        say(line)


def _print_scores(names: list[str], scores: dict[str, Any], untuned: dict[str, Any], width: int) -> None:
    for name in names:
        if scores.get(name) is not None:
            before = f"  (untuned: {score_text(untuned[name])})" if name in untuned else ""
            say(f"  {name:<{width}} {score_text(scores[name])}{before}")


def print_comparison(found: list[dict[str, Any]]) -> None:
    rows = [
        ["model", *(names_text([each["model"]]) for each in found)],
        ["data", *(names_text(each["data"]) for each in found)],
    ]
    rows.append(["winner", *(f"trial {each['trial']}" for each in found)])
    for section, text in (("params", value_text), ("scores", score_text)):
        for name in dict.fromkeys(name for each in found for name in each[section]):
            rows.append([name, *(text(each[section][name]) if name in each[section] else "-" for each in found)])
    print_table(["", *(each["study"] for each in found)], rows)
    for each in found[1:]:
        start = f"{each['study']} against {found[0]['study']}"
        if (paired := each["against_first"]) is None:
            say(f"{start}: they share no eval set and metric, so their scores cannot be compared.")
            continue
        line = f"{start}: a gain of {score_text(paired['gain'])} in {paired['metric']}"
        if interval := paired["interval"]:
            line += f" (95% interval {' to '.join(map(score_text, interval))})"
            line += ", so they cannot be told apart" * (interval[0] <= 0 <= interval[1])
        say(f"{line}.")
    for result in found:
        for warning in result["warnings"]:
            say(f"{result['study']}: {warning}")


def print_status(status: dict[str, Any]) -> None:
    counts = ", ".join(f"{count} {state}" for state, count in status["states"].items() if count)
    done = f"{status['done']} of {status['trials']} trials done"
    say(f"{status['study']} is {status['state']}: {done} ({counts or 'none begun'})")
    say(f"  Folder: {status['folder']}\n  Store: {status['storage']}")
    if status["budget"] is not None:
        say(f"  Budget: {spending_text(status)}")
    if status["parked"]:
        say(f"  Parked: {status['parked']} of the paused trials, which may yet be promoted")
    metric = status["metric"]
    if best := status["best"]:
        untuned = f" (untuned: {score_text(status['baseline'].get(metric))})" if status["baseline"] else ""
        say(f"  Best: trial {best['number']}, {metric} {score_text(best['value'])}{untuned}")
    for trial in status["running"]:
        say(f"  Running: trial {trial['number']} at {trial['progress']:.0%}  {params_text(trial['params'])}")
    for driver in status["drivers"]:
        say(f"  Driver: process {driver['pid']} on {driver['host']}")
    for job in status["jobs"]:
        say(f"  Slurm job {job['id']}: {job['state']}" + (f" ({job['reason']})" if job["reason"] else ""))
    if status["seconds_left"] is not None:
        say(f"  About {duration_text(status['seconds_left'])} of work is left.")


def print_plan(plan: dict[str, Any]) -> None:
    for own in plan.get("variants") or [plan]:
        if "variant" in own:
            say(f"\n== {own['variant']}")
        if "fault" in own:
            say(f"Left out: {own['fault']}")
        else:
            _print_plan(own)


def _print_plan(plan: dict[str, Any]) -> None:
    say(f"{plan['parameters']:,} parameters; quantization {plan['quantization']}, dtype {plan['dtype']}.")
    if plan["expert_parameters"] and plan["quantization"] != "none":
        say(f"{plan['expert_parameters']:,} of them are experts, which bitsandbytes leaves in {plan['dtype']}.")
    say(f"Longest example: {plan['longest']:,} tokens ({plan['longest_from']}).")
    say(f"Each device has {size_text(plan['device_bytes'])}. Trials at once: {plan['trials_at_once']}.")
    for found in plan["extremes"]:
        parts = ", ".join(f"{name} {size_text(size)}" for name, size in found["estimated_parts"].items() if size)
        split = f"{found['ranks']} ranks x micro-batch {found['micro_batch_size']} x {found['accumulation']} passes"
        say(f"\n{params_text(found['params']) or 'The one trial'}")
        say(f"  {found['trainable_parameters']:,} parameters train. A batch of {found['batch_size']}: {split}.")
        fits = "fits" if found["fits"] else "does not fit"
        say(f"  Estimated {size_text(found['estimated_bytes'])} a device, which {fits}: {parts}.")
    if plan["parked"]:
        each, total = size_text(plan["checkpoint_bytes"]), size_text(plan["parked_bytes"])
        say(f"\nUp to {plan['parked']} parked trials keep a checkpoint of up to {each} each: {total} on disk.")
    say("\nEstimates for the largest point:")
    names = ("strategy", "offload", "micro_batch_size", "activation_checkpointing", "estimated_bytes", "fits")
    rows, word = ([found[name] for name in names] for found in plan["strategies"]), {True: "yes", False: "no"}
    shown = ([*how, word[checkpointing], size_text(size), word[fits]] for *how, checkpointing, size, fits in rows)
    print_table(["strategy", "offload", "micro-batch", "checkpointing", "memory", "fits"], shown)
