"""Starts a worker for something that is not a trial, and waits for its answer."""

import dataclasses
import json
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from sweeper import launchers
from sweeper.data.prepared import Prepared
from sweeper.driver import crash
from sweeper.driver.kinds import Setup
from sweeper.errors import InputError, RunError, redact
from sweeper.launchers import devices
from sweeper.launchers.devices import Slot
from sweeper.protocol import messages
from sweeper.protocol.folders import AttemptFolder, StudyFolder, TrialFolder
from sweeper.protocol.messages import Evaluation, Params, Progress, ScoringTask
from sweeper.sizing.estimate import Shape
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord
from sweeper.wording import ProgressLines, Say


@dataclasses.dataclass(frozen=True)
class InspectedModel:
    """What building a model without its weights shows."""

    adaptable: list[str]  # the names of the layers that can take an adapter
    blocks: list[str]  # and those of the other modules
    shapes: list[Shape]  # with each point's adapters


def run_tool(
    setup: Setup, variant: str, task: ScoringTask, slot: Slot | None = None, say: Say = lambda line: None
) -> Evaluation:
    """Runs `task` on the model and the tokens of the variant with that key, and tells `say` how far it is.

    Without a `slot`, it takes one rank, with the devices of the first.
    """
    folder = TrialFolder(StudyFolder(setup.spec.folder).tools / uuid.uuid4().hex[:8]).attempt(1)
    folder.path.mkdir(parents=True)
    _run_worker(setup, variant, task, folder, slot or setup.slots[0].alone(), ProgressLines(say))
    for event, _ in messages.read_events(folder.events, 0):
        if isinstance(event, Evaluation):
            shutil.rmtree(folder.trial.path)
            return event
    cause = crash.of_ranks(folder, folder, kernel_killed=False)
    if cause.kind == "scorer_changed":
        raise RunError(f"{cause.message} Run sweeper score first.")
    raise RunError(f"{cause.message}\n  Log: {cause.log}")


def lock_devices(slot: Slot) -> list[int]:
    """Returns the locks of the slot's GPUs. What is not a trial does not wait for them."""
    locks = devices.lock(slot)
    if locks is None:
        raise RunError(f"{slot.label} is in use by another sweeper. Wait, or add --set resources.devices=cpu.")
    return locks


def _run_worker(
    setup: Setup, variant: str, task: ScoringTask, folder: AttemptFolder, slot: Slot, progress: ProgressLines
) -> None:
    """Starts the slot's ranks, and waits until they have ended."""
    blank_trial = TrialRecord(0, {}, variant=variant)
    locks = lock_devices(slot)
    request = setup.request(blank_trial, slot, measure_baseline=False)
    messages.write(folder.request, dataclasses.replace(request, tool=task))
    worker = launchers.active().Worker(setup.job(blank_trial, folder), slot, locks)
    devices.unlock(locks)  # the worker holds them from here on
    events_read = 0
    try:
        while not worker.is_gone():
            for event, offset in messages.read_events(folder.events, events_read):
                events_read = offset
                if isinstance(event, Progress):
                    progress.show(event.stage, event.share)
            time.sleep(0.1)
    finally:
        worker.stop()
        worker.process.wait()


def inspect_model(
    spec: Spec, folder: Path, points: Sequence[Params], prepared: Prepared | None = None
) -> InspectedModel:
    """Builds the model without weights, and puts each point's adapters on it."""
    model = spec.built_in()[0]
    head = None
    adapter = None
    if prepared:
        if facts := prepared.read_summary().head:
            head = facts.to_json()
        if model.adapter:
            adapter = str(prepared.adapter)
    question = {"spec": spec.model_dump(mode="json"), "folder": str(folder), "more": [points, head, adapter]}
    answer = dict(json.loads(_ask("-m", "sweeper.training.tools.shapes", given=json.dumps(question))))
    if "unfit" in answer:
        raise InputError(f"The adapter {model.adapter} cannot be used with {model.name}: {answer['unfit']}.")
    if "refused" in answer:
        raise InputError(f"PEFT cannot put these adapters on {model.name}: {answer['refused']}")
    shapes = [Shape(**shape) for shape in answer["shapes"]]
    return InspectedModel(adaptable=answer["adaptable"], blocks=answer["blocks"], shapes=shapes)


def model_shapes(spec: Spec, folder: Path, points: Sequence[Params], prepared: Prepared | None = None) -> list[Shape]:
    return inspect_model(spec, folder, points, prepared).shapes


def torch_gpus() -> int:
    return int(_ask("-c", "import torch; print(torch.cuda.device_count() * torch.cuda.is_available())"))


def _ask(*arguments: str, given: str = "") -> str:
    """Returns the last line that another Python prints, so that this process stays free of torch."""
    done = subprocess.run([sys.executable, "-P", *arguments], input=given, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RunError(redact((done.stderr.strip() or "Python ended with no message.").splitlines()[-1]))
    return done.stdout.splitlines()[-1]
