"""Prints what a study would take: the memory from `plan`, and the time and disk from `run --smoke`."""

from typing import Any

from sweeper.cli.printing.output import print_table, say
from sweeper.wording import duration_text, params_text, size_text


def print_plan(plan: dict[str, Any]) -> None:
    if "variants" not in plan:
        _print_variant_plan(plan)
        return
    for variant_plan in plan["variants"]:
        say(f"\n== {variant_plan['variant']}")
        if "fault" in variant_plan:
            say(f"Left out: {variant_plan['fault']}")
        else:
            _print_variant_plan(variant_plan)


def _print_variant_plan(plan: dict[str, Any]) -> None:
    say(f"{plan['parameters']:,} parameters; quantization {plan['quantization']}, dtype {plan['dtype']}.")
    if plan["expert_parameters"] and plan["quantization"] != "none":
        say(f"{plan['expert_parameters']:,} of them are experts, which bitsandbytes leaves in {plan['dtype']}.")
    say(f"Longest example: {plan['longest']:,} tokens ({plan['longest_from']}).")
    say(f"Each device has {size_text(plan['device_bytes'])}. Trials at once: {plan['trials_at_once']}.")
    if plan["most_trials_per_device"] > 1:
        say(_sharing_line(plan))
    for estimate in plan["extremes"]:
        _print_extreme(estimate)
    if plan["parked"]:
        checkpoint = size_text(plan["checkpoint_bytes"])
        total = size_text(plan["parked_bytes"])
        say(f"\nUp to {plan['parked']} parked trials keep a checkpoint of up to {checkpoint} each: {total} on disk.")
    say("\nEstimates for the largest point:")
    titles = ["strategy", "offload", "micro-batch", "checkpointing", "memory", "fits"]
    print_table(titles, map(_strategy_row, plan["strategies"]))


def _sharing_line(plan: dict[str, Any]) -> str:
    count = plan["most_trials_per_device"]
    if plan["trials_per_device"] == "auto":
        return f"Up to {count} trials may come to share each GPU, as long as its throughput rises."
    return f"{count} trials share each GPU, so each must fit in its part of that memory."


def _checkpointing_text(estimate: dict[str, Any]) -> str:
    share = estimate["checkpointed_share"]
    return {0: "no", 1: "yes"}.get(share, f"{share:.0%} of layers")


def _print_extreme(estimate: dict[str, Any]) -> None:
    say(f"\n{params_text(estimate['params']) or 'The one trial'}")
    split = (
        f"{estimate['ranks']} ranks x micro-batch {estimate['micro_batch_size']} x {estimate['accumulation']} passes"
    )
    say(f"  {estimate['trainable_parameters']:,} parameters train. A batch of {estimate['batch_size']}: {split}.")
    if estimate["unpacked"]:
        say("  There is room to keep the 4-bit weights dequantised too, which is faster.")
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in estimate["estimated_parts"].items() if size)
    fits = "fits" if estimate["fits"] else "does not fit"
    say(f"  Estimated {size_text(estimate['estimated_bytes'])} a device, which {fits}: {parts}.")


def _strategy_row(estimate: dict[str, Any]) -> list[Any]:
    return [
        estimate["strategy"],
        estimate["offload"],
        estimate["micro_batch_size"],
        _checkpointing_text(estimate),
        size_text(estimate["estimated_bytes"]),
        "yes" if estimate["fits"] else "no",
    ]


def print_projection(projection: dict[str, Any]) -> None:
    peak_bytes = max(run["peak_memory_bytes"] or 0 for run in projection["runs"])
    say(f"Peak memory: {size_text(peak_bytes)} on a device.")
    trial_time = duration_text(projection["projected_trial_seconds"])
    study_time = duration_text(projection["projected_seconds"])
    say(
        f"Projected: {trial_time} a trial, and {study_time} for {projection['trials']} trials if none is stopped early."
    )
    disk = size_text(projection["projected_disk_bytes"])
    say(f"Projected disk: up to {disk}, with {size_text(projection['free_disk_bytes'])} free.")
