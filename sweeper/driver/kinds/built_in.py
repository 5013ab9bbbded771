"""Trials of the built-in trainer."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sweeper.driver import crash
from sweeper.driver.attempt import Attempt
from sweeper.driver.crash import Crash
from sweeper.driver.kinds import Outcome, Setup
from sweeper.launchers.devices import Slot
from sweeper.launchers.local import Job
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import HUB_OFFLINE_VARIABLE, Request
from sweeper.sizing import ladder
from sweeper.sizing.estimate import Estimator, Shape
from sweeper.spec.settings import Spec
from sweeper.spec.trial import TrialSettings
from sweeper.store.records import TrialRecord

STEPS_TO_PEAK = 2  # the second step tries the longest micro-batch


@dataclass(frozen=True)
class BuiltInSetup(Setup):
    model_path: Path | None = None
    longest: int = 0  # tokens in the longest example
    shape: Shape | None = None  # with the space's largest adapters
    target_share: float = 1.0
    parameters: int = 0  # counted only where variants are weighed against each other

    def reuses_worker(self, trial: TrialRecord) -> bool:
        resources, train = self.spec.resources, TrialSettings.of(self.spec, trial.params).train
        leaks = train.optimizer.startswith("paged")  # bitsandbytes never frees such an optimiser's state
        return resources.parallelism.is_reusable(train.method) and resources.reuse_workers is not False and not leaks

    def request(self, trial: TrialRecord, slot: Slot, measure_baseline: bool) -> Request:
        return Request(
            trial.number,
            trial.params | trial.overrides,
            spec=self.spec.model_dump(mode="json"),
            model_path=str(self.model_path),
            data_path=str(self.data_path),
            device="cuda" if slot.gpus else "cpu",
            world_size=slot.size,
            micro_batch_size=trial.micro_batch_size or 1,
            activation_checkpointing=trial.activation_checkpointing,
            short_of_memory=trial.ran_out or trial.activation_checkpointing,
            measure_peak=bool(trial.overrides),  # a shortened trial stands for a whole one
            measure_baseline=measure_baseline,
            checkpoint=trial.checkpoint["path"] if trial.checkpoint else None,
            stay=self.reuses_worker(trial),
            seed=trial.seed,
            saved=trial.checkpoint,
            history=trial.history,
            workdir=str(self.workdir),
            loss_sets={name: str(path) for name, path in self.loss_sets.items()},
            fingerprints=dict(self.fingerprints),
        )

    def job(self, trial: TrialRecord, folder: AttemptFolder) -> Job:
        # Everything was downloaded beforehand, but a model's own code may fetch more.
        offline = {} if self.spec.built_in()[0].trust_remote_code else {"HF_HUB_OFFLINE": "1"}
        offline[HUB_OFFLINE_VARIABLE] = os.environ.get("HF_HUB_OFFLINE", "0")
        return Job(folder, variables=offline, sharded=self.spec.resources.parallelism.is_sharded)

    def diagnose(self, attempt: Attempt, kernel_killed: bool) -> Crash:
        return crash.of_ranks(attempt.folder, attempt.worker, kernel_killed)

    def has_saved(self, attempt: Attempt) -> bool:
        return (attempt.trial.finished or {}).get("outcome") == "paused"

    def will_save(self, attempt: Attempt) -> bool:
        return attempt.trial.started is not None  # not while it still loads

    def fit(self, trial: TrialRecord, slot: Slot, others: Iterable[TrialRecord]) -> None:
        hardware = _hardware_of(self.spec, slot)
        if trial.hardware == hardware and (trial.checkpoint or not trial.ran_out):
            return  # a trial that goes on where it was keeps its layout, and so its exact numbers
        if trial.hardware != hardware:
            trial.micro_batch_size, trial.activation_checkpointing = self.first_rung(trial, slot)
            trial.hardware, trial.ran_out = hardware, False
        for other in others:  # only lessons that then worked: one hopeless trial must not slow all the rest
            has_worked = other.state not in ("oom", "paused") and (other.history or other.points > STEPS_TO_PEAK)
            if other.ran_out and other.hardware == hardware and has_worked:
                trial.micro_batch_size = min(trial.micro_batch_size or 1, other.micro_batch_size or 1)
                trial.activation_checkpointing |= other.activation_checkpointing

    def first_rung(self, trial: TrialRecord, slot: Slot) -> tuple[int, bool]:
        settings, gpus = TrialSettings.of(self.spec, trial.params), slot.gpus
        if not (self.shape and gpus and (memory := min(gpu.memory_bytes for gpu in gpus))):
            return ladder.first_rung(settings, bool(gpus), slot.size, self.longest)
        layout = Estimator(self.shape, settings, True, len(gpus), memory, self.longest, self.target_share).first_fit()
        return layout.micro_batch_size, layout.activation_checkpointing

    def out_of_memory(self, trial: TrialRecord) -> Outcome:
        if trial.started is None:
            return "oom", f"ran out of memory while loading the model.\n  {self.loading_advice()}"
        resources, size, trial.ran_out = self.spec.resources, trial.micro_batch_size or 1, True
        if lower := ladder.step_down(resources, size, trial.activation_checkpointing):
            trial.micro_batch_size, trial.activation_checkpointing = lower
            how = f"micro-batch {lower[0]}" if lower[0] < size else "activation checkpointing"
            return "paused", f"ran out of memory; going on with {how}"
        fixed = [
            name for name in ("micro_batch_size", "activation_checkpointing") if getattr(resources, name) != "auto"
        ]
        first = f"Set resources.{fixed[0]}: auto. " if fixed else ""
        return "oom", (
            f"ran out of memory at micro-batch {size} (longest example: {self.longest:,} tokens).\n  {first}"
            "More GPUs will not help while each holds a whole example. Lower data.max_length, or set "
            "resources.strategy: layers or resources.offload."
        )

    def loading_advice(self) -> str:
        is_quantized, shape = self.spec.built_in()[0].quantization != "none", self.shape
        if is_quantized:  # fsdp and zero3 would load it whole
            return "Split it over several GPUs with resources.strategy: layers. sweeper plan shows what fits."
        would_help = self.spec.train.method == "lora" and not (shape and shape.experts > shape.quantizable)
        first = "Use model.quantization: nf4, or split" if would_help else "Split"
        return f"{first} it over more GPUs with resources.strategy: layers, fsdp or zero3."


def _hardware_of(spec: Spec, slot: Slot) -> str:
    device = f"{slot.gpus[0].name} {slot.gpus[0].memory_bytes}" if slot.gpus else "cpu"
    shaping = {"strategy", "offload", "max_memory", "micro_batch_size", "activation_checkpointing", "packing"}
    return f"{slot.device_count} x {device}, {spec.resources.model_dump_json(include=shaping)}"
