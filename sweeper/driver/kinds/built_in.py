"""Trials of the built-in trainer."""

import os
from collections.abc import Iterable

from sweeper.driver import crash
from sweeper.driver.attempt import Attempt
from sweeper.driver.crash import Crash
from sweeper.driver.endings import Cause, Ending
from sweeper.driver.kinds import ReadyVariant, Setup
from sweeper.launchers.devices import Slot
from sweeper.launchers.local import Job
from sweeper.protocol.folders import AttemptFolder, StudyFolder
from sweeper.protocol.messages import HUB_OFFLINE_VARIABLE, Request
from sweeper.sizing import ladder
from sweeper.sizing.estimate import Estimator, Shape
from sweeper.sizing.ladder import Rung
from sweeper.spec.settings import Resources, Spec
from sweeper.spec.trial import TrialSettings
from sweeper.store.records import TrialRecord

STEPS_TO_PEAK = 2  # the second step tries the longest micro-batch
_COMPILER_CACHE = "TORCHINDUCTOR_CACHE_DIR"


class BuiltInSetup(Setup):
    def shares_worker(self, variant: str, other: str) -> bool:
        return _loaded_for(self.variants[variant]) == _loaded_for(self.variants[other])

    def reuses_worker(self, trial: TrialRecord) -> bool:
        resources = self.spec.resources
        train = self.variants[trial.variant].spec.train_with(trial.params)
        leaks = train.optimizer.startswith("paged")  # bitsandbytes never frees such an optimiser's state
        return resources.parallelism.is_reusable(train.method) and resources.reuse_workers is not False and not leaks

    def request(self, trial: TrialRecord, slot: Slot, measure_baseline: bool) -> Request:
        variant = self.variants[trial.variant]
        sweep = self.spec.model_dump(mode="json", include={"sweep"})  # a child study has its own
        return Request(
            trial.number,
            trial.params | trial.overrides,
            spec=variant.spec.model_dump(mode="json") | sweep,
            model_path=str(variant.model_path),
            data_path=str(variant.data_path),
            device="cuda" if slot.gpus else "cpu",
            world_size=slot.size,
            micro_batch_size=trial.micro_batch_size or 1,
            activation_checkpointing=trial.activation_checkpointing,
            checkpointed_share=trial.checkpointed_share,
            unpacked=trial.unpacked,
            planned_trials=slot.planned_trials,
            short_of_memory=trial.ran_out or trial.activation_checkpointing,
            measure_peak=bool(trial.overrides),  # a shortened trial stands for a whole one
            measure_baseline=measure_baseline,
            checkpoint=trial.checkpoint.path if trial.checkpoint else None,
            stay=self.reuses_worker(trial),
            seed=trial.seed,
            saved=trial.checkpoint,
            history=list(trial.history),
            workdir=str(self.workdir),
            loss_sets={name: str(path) for name, path in variant.loss_sets.items()},
            fingerprints=dict(self.fingerprints),
            complete_at=self.complete_at,
        )

    def job(self, trial: TrialRecord, folder: AttemptFolder) -> Job:
        # Everything was downloaded beforehand, but a model's own code may fetch more.
        model = self.variants[trial.variant].spec.built_in()[0]
        variables = {}
        if not model.trust_remote_code:
            variables["HF_HUB_OFFLINE"] = "1"
        variables[HUB_OFFLINE_VARIABLE] = os.environ.get("HF_HUB_OFFLINE", "0")
        if _COMPILER_CACHE not in os.environ:  # torch's own choice is in /tmp, which a requeued job does not find again
            variables[_COMPILER_CACHE] = str(StudyFolder(self.spec.folder).compiled)
        return Job(folder, variables=variables, sharded=self.spec.resources.parallelism.is_sharded)

    def diagnose(self, attempt: Attempt, kernel_killed: bool) -> Crash:
        return crash.of_ranks(attempt.folder, attempt.worker, kernel_killed)

    def has_saved(self, attempt: Attempt) -> bool:
        finished = attempt.trial.finished
        return finished is not None and finished.outcome == "paused"

    def will_save(self, attempt: Attempt) -> bool:
        return attempt.trial.started is not None  # not while it still loads

    def fit(self, trial: TrialRecord, slot: Slot, others: Iterable[TrialRecord]) -> None:
        hardware = _hardware_of(self.spec, slot)
        if trial.hardware != hardware:
            _put_on(_first_rung(self.variants[trial.variant], trial, slot), trial)
            trial.hardware = hardware
            trial.ran_out = False
        elif trial.checkpoint or not trial.ran_out:
            return  # a trial that goes on where it was keeps its layout, and so its exact numbers
        for other in others:
            if _has_a_lesson_for(other, trial):
                _put_on(_rung_of(trial).at_most(_rung_of(other)), trial)

    def out_of_memory(self, trial: TrialRecord) -> Ending:
        variant = self.variants.get(trial.variant)  # another driver's trial may be of one that is not set up here
        if trial.started is None:
            if variant:
                advice = _loading_advice(variant.spec, variant.shape)
            else:
                advice = _loading_advice(self.spec, None)
            return Ending("oom", Cause.OUT_OF_MEMORY, f"ran out of memory while loading the model.\n  {advice}")
        resources = self.spec.resources
        rung = _rung_of(trial)._replace(unpacked=trial.started.unpacked)  # the worker may have found no room for it
        trial.ran_out = True
        if lower := ladder.step_down(resources, rung):
            _put_on(lower, trial)
            return Ending("paused", Cause.OUT_OF_MEMORY, f"ran out of memory; going on with {_change(rung, lower)}")
        longest = variant.longest if variant else 0
        sentence = f"ran out of memory at micro-batch {rung.micro_batch_size} (longest example: {longest:,} tokens)."
        return Ending("oom", Cause.OUT_OF_MEMORY, f"{sentence}\n  {_training_advice(resources)}")


def _loaded_for(variant: ReadyVariant) -> object:
    """Returns all that a worker keeps from one trial to the next."""
    train = variant.spec.train
    return variant.data_path, variant.spec.model, train.method, train.modules_to_save


def _has_a_lesson_for(other: TrialRecord, trial: TrialRecord) -> bool:
    """Tells whether `other` ran out of memory where `trial` runs, and then found smaller settings that worked.

    Only such lessons count: one hopeless trial must not slow all the rest.
    """
    if not other.ran_out or other.variant != trial.variant or other.hardware != trial.hardware:
        return False
    if other.state in ("oom", "paused"):
        return False
    return bool(other.history) or other.points > STEPS_TO_PEAK


def _rung_of(trial: TrialRecord) -> Rung:
    share = trial.checkpointed_share if trial.activation_checkpointing else 0.0
    return Rung(trial.micro_batch_size or 1, share, trial.unpacked)


def _put_on(rung: Rung, trial: TrialRecord) -> None:
    trial.micro_batch_size = rung.micro_batch_size
    trial.activation_checkpointing = rung.checkpointed_share > 0
    trial.checkpointed_share = rung.checkpointed_share
    trial.unpacked = rung.unpacked


def _first_rung(variant: ReadyVariant, trial: TrialRecord, slot: Slot) -> Rung:
    settings = TrialSettings.of(variant.spec, trial.params)
    memory = min((gpu.memory_bytes for gpu in slot.gpus), default=0)
    if not (variant.shape and memory):
        return ladder.first_rung(settings, bool(slot.gpus), slot.size, variant.longest)
    estimator = Estimator(
        shape=variant.shape,
        settings=settings,
        on_gpu=True,
        devices=len(slot.gpus),
        device_bytes=memory,
        longest=variant.longest,
        target_share=variant.target_share,
        planned_trials=slot.planned_trials,
    )
    return estimator.first_fit().rung


def _change(rung: Rung, lower: Rung) -> str:
    if lower.micro_batch_size < rung.micro_batch_size:
        return f"micro-batch {lower.micro_batch_size}"
    if rung.unpacked:
        return "its weights in 4 bits only"
    return f"activation checkpointing in {lower.checkpointed_share:.0%} of its layers"


def _loading_advice(spec: Spec, shape: Shape | None) -> str:
    if spec.built_in()[0].quantization != "none":  # fsdp and zero3 would load it whole
        return "Split it over several GPUs with resources.strategy: layers. sweeper plan shows what fits."
    is_mostly_experts = shape is not None and shape.experts > shape.quantizable  # which are not quantised
    how = "it over more GPUs with resources.strategy: layers, fsdp or zero3."
    if spec.train.method == "lora" and not is_mostly_experts:
        return f"Use model.quantization: nf4, or split {how}"
    return f"Split {how}"


def _training_advice(resources: Resources) -> str:
    advice = (
        "More GPUs will not help while each holds a whole example. Lower data.max_length, or set "
        "resources.strategy: layers or resources.offload."
    )
    for name in ("micro_batch_size", "activation_checkpointing"):
        if getattr(resources, name) != "auto":
            return f"Set resources.{name}: auto. {advice}"
    return advice


def _hardware_of(spec: Spec, slot: Slot) -> str:
    """Returns a name for all that decides how much memory a trial has."""
    device = f"{slot.gpus[0].name} {slot.gpus[0].memory_bytes}" if slot.gpus else "cpu"
    shaping = {"strategy", "offload", "max_memory", "micro_batch_size", "activation_checkpointing", "packing"}
    return f"{slot.device_count} x {device}, {spec.resources.model_dump_json(include=shaping)}"
