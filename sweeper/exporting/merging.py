"""Merges an adapter into its base model, in the narrowest type that keeps what the trial gained."""

import sys
from dataclasses import replace
from pathlib import Path

from sweeper.driver.kinds import Setup
from sweeper.driver.tools import run_tool
from sweeper.errors import RunError
from sweeper.exporting.choice import Choice, Scored
from sweeper.exporting.guard import MergeGuard
from sweeper.models.checkpoints import INDEX_FILE
from sweeper.protocol.examples import Examples
from sweeper.protocol.messages import ScoringTask
from sweeper.results.card import Merged
from sweeper.session.inputs import locate_model
from sweeper.session.preflight import set_up_for_merging
from sweeper.session.stored_spec import stored_variant_spec
from sweeper.spec.loading import Overrides
from sweeper.spec.objectives import SFT
from sweeper.spec.settings import Resources
from sweeper.store.records import VariantRecord


def merge(choice: Choice, folder: Path, overrides: Overrides) -> Merged:
    """Writes the weights and their config into `folder`. The scores are those of what was written."""
    variant = choice.variant
    setup = _set_up(variant, overrides)
    model = setup.spec.built_in()[0]
    task = ScoringTask(weights=str(choice.weights), split="eval")
    adapter = choice.scored
    base = "original"
    is_stored_quantised = "quantization_config" in locate_model(setup.spec, variant).config
    if is_stored_quantised or model.quantization != "none":
        base = "dequantised"
    # A preference is measured against the quantised model, and a head should keep the very scores that it had.
    if base == "dequantised" and not is_stored_quantised and setup.spec.train.task is SFT:
        # The adapter learnt to make up for the rounding of its base, so it may do worse on the exact weights.
        on_original = _run(setup, variant, replace(task, quantization="none"))
        if setup.spec.objective.rank(on_original.scores) < setup.spec.objective.rank(adapter.scores):
            task = replace(task, quantization="none")
            adapter = on_original
            base = "original"

    with choice.store.read() as reader:
        targets = reader.eval_set(variant.key).targets
    guard = MergeGuard(variant.spec, variant.baseline or {}, targets, adapter)
    task = replace(task, into=str(folder))
    merged = _run(setup, variant, task)
    dtype = model.dtype
    widened_because = None
    if dtype != "fp32" and (loss := guard.lost_to_rounding(merged)):
        widened_because = f"in {dtype} the merge took {loss}"
        _say(f"In {dtype} the merge takes {loss}. Merging again in fp32.")
        for file in [*folder.glob("model*.safetensors"), folder / INDEX_FILE]:
            file.unlink(missing_ok=True)
        dtype = "fp32"
        merged = _run(setup, variant, replace(task, dtype=dtype))
    if dtype == "fp32" and (loss := guard.clearly_lost(merged)):
        raise RunError(
            f"Even in fp32, merging would take {loss}, which is more than rounding or chance. Nothing was written.\n"
            f"  The adapter that was scored is in {choice.weights}, and PEFT loads it from there."
        )
    return Merged(merged.scores, base, dtype, widened_because, merged.examples.answers)


def _set_up(variant: VariantRecord, overrides: Overrides) -> Setup:
    """Merging needs one process, so it runs wherever the study's folder is, with or without its GPUs."""
    spec = stored_variant_spec(variant, overrides)
    anywhere = {"devices": spec.resources.devices if overrides else "auto", "devices_per_trial": "all"}
    spec = spec.with_settings({"resources": Resources.model_validate(anywhere)})
    return set_up_for_merging(spec, variant, _say)


def _run(setup: Setup, variant: VariantRecord, task: ScoringTask) -> Scored:
    evaluation = run_tool(setup, variant.key, task)
    return Scored(evaluation.metrics, Examples.of(evaluation.example_losses, evaluation.details))


def _say(line: str) -> None:
    print(line, file=sys.stderr)
