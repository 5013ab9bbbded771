"""Turns a claimed trial into the request that its worker reads and the job that starts that worker."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.launchers.devices import Slot
from sweeper.launchers.local import Job
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import PARAMS_VARIABLE, SEED_VARIABLE, TRIAL_DIR_VARIABLE, TRIAL_VARIABLE, Request
from sweeper.spec.loading.rules import PLACEHOLDER
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord


@dataclass(frozen=True)
class Setup:
    """What this run's trials have in common."""

    spec: Spec
    workdir: Path
    slots: list[Slot]
    model_path: Path | None = None
    data_path: Path | None = None
    longest: int = 0  # tokens in the longest example
    hidden_size: int | None = None

    @property
    def reuses_workers(self) -> bool:
        spec = self.spec
        can = spec.command is None and spec.train.method == "lora" and spec.resources.strategy == "ddp"
        return can and spec.resources.reuse_workers is not False

    def request(self, trial: TrialRecord, slot: Slot, measure_baseline: bool) -> Request:
        if self.spec.command:
            sweep = self.spec.sweep
            judged_at = [] if sweep.pruner == "none" else sweep.evaluate_at
            return Request(trial.number, trial.params, metric=sweep.metric, judged_at=judged_at)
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
            stay=self.reuses_workers,
            seed=trial.seed,
        )

    def job(self, trial: TrialRecord, folder: AttemptFolder) -> Job:
        if self.spec.command is None:
            # Everything was downloaded beforehand, but a model's own code may fetch more.
            offline = {} if self.spec.built_in()[0].trust_remote_code else {"HF_HUB_OFFLINE": "1"}
            return Job(folder, variables=offline, sharded=self.spec.resources.strategy != "ddp")
        number, own = str(trial.number), str(folder.trial.weights)
        command = [
            _filled(argument, {"trial": number, "trial_dir": own} | trial.params) for argument in self.spec.command
        ]
        seed = self.spec.seed if trial.seed is None else trial.seed
        variables = {PARAMS_VARIABLE: json.dumps(trial.params), SEED_VARIABLE: str(seed)}
        return Job(folder, command, self.workdir, variables | {TRIAL_VARIABLE: number, TRIAL_DIR_VARIABLE: own})


def _filled(argument: str, params: dict[str, Any]) -> str:
    def replace(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[2]
        value = params[match[1]]
        return value if isinstance(value, str) else json.dumps(value)

    return re.sub(PLACEHOLDER.pattern + r"|\{(\{[A-Za-z_][\w.-]*\})\}", replace, argument)
