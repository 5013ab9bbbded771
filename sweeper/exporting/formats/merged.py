"""Exports an adapter merged into its base model, in the narrowest type that keeps what the trial gained."""

from dataclasses import dataclass, replace

from sweeper.driver.kinds import Setup
from sweeper.driver.tools import run_tool
from sweeper.errors import RunError
from sweeper.exporting import base_files, precision
from sweeper.exporting.choice import Choice
from sweeper.exporting.guard import GainGuard
from sweeper.exporting.interface import Exported, Merged, Request
from sweeper.exporting.side_files import write_side_files
from sweeper.models.architectures import is_encoder
from sweeper.models.checkpoints import INDEX_FILE
from sweeper.protocol.examples import Scored
from sweeper.protocol.messages import ScoringTask
from sweeper.session.inputs import locate_model
from sweeper.spec.objectives import SFT
from sweeper.store.records import VariantRecord


@dataclass(frozen=True)
class _Target:
    """Says which form of the base model the adapter is merged into."""

    name: str  # original or dequantised
    task: ScoringTask  # has the tool load the adapter on that form
    adapter: Scored  # on that form


def write(request: Request) -> Exported:
    base = request.require_base()
    base_files.copy_model_files(base.path, request.folder)
    merged = _merge(request)
    usage = write_side_files(request.choice, base, request.folder, request.name, is_adapter=False)
    description = f"A LoRA adapter merged into the {merged.base} weights of"
    return Exported(description=description, library="transformers", usage=usage, merged=merged)


def _merge(request: Request) -> Merged:
    """Writes the weights and their config into the folder. The scores are those of what was written."""
    choice = request.choice
    folder = request.folder
    variant = choice.variant
    setup = request.set_up()
    target = _choose_target(choice, setup)
    with choice.store.read() as reader:
        targets = reader.eval_set(variant.key).targets
    guard = GainGuard(variant.spec, variant.baseline or {}, targets, target.adapter)

    task = replace(target.task, into=str(folder))
    model, _ = setup.spec.built_in()
    dtype = model.dtype
    widened_because = None
    if precision.needs_fp32(setup.spec, is_encoder(request.require_base().config)):
        dtype = "fp32"
        widened_because = precision.REASON
        task = replace(task, dtype=dtype)
    merged = _run(setup, variant, task)
    if dtype != "fp32" and (loss := guard.lost_to_rounding(merged)):
        widened_because = f"in {dtype} the merge took {loss}"
        request.say(f"In {dtype} the merge takes {loss}. Merging again in fp32.")
        for file in [*folder.glob("model*.safetensors"), folder / INDEX_FILE]:
            file.unlink(missing_ok=True)
        dtype = "fp32"
        merged = _run(setup, variant, replace(task, dtype=dtype))
    if dtype == "fp32" and (loss := guard.clearly_lost(merged)):
        raise RunError(
            f"Even in fp32, merging would take {loss}, which is more than rounding or chance. Nothing was written.\n"
            f"  The adapter that was scored is in {choice.weights}, and PEFT loads it from there."
        )
    return Merged(
        scored=merged,
        base=target.name,
        dtype=dtype,
        widened_because=widened_because,
    )


def _choose_target(choice: Choice, setup: Setup) -> _Target:
    """Chooses the base model as it was trained on, or its unquantised weights if the adapter does better on them."""
    spec = setup.spec
    model, _ = spec.built_in()
    as_trained = ScoringTask(weights=str(choice.weights), split="eval")
    dequantised = _Target("dequantised", as_trained, choice.scored)
    if "quantization_config" in locate_model(spec, choice.variant).config:  # it is stored so, and has no other form
        return dequantised
    if model.quantization == "none":
        return _Target("original", as_trained, choice.scored)
    # A preference is measured against the quantised model, and a head should keep the very scores that it had.
    if spec.train.task is not SFT:
        return dequantised
    # The adapter learnt to make up for the rounding of its base, so it may do worse on the exact weights.
    unquantised = replace(as_trained, quantization="none")
    on_original = _run(setup, choice.variant, unquantised)
    if spec.objective.rank(on_original.scores) < spec.objective.rank(choice.scored.scores):
        return _Target("original", unquantised, on_original)
    return dequantised


def _run(setup: Setup, variant: VariantRecord, task: ScoringTask) -> Scored:
    return run_tool(setup, variant.key, task).scored()
