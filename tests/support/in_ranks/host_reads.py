"""Counts all that would make the host wait for a GPU, and writes `reads-RANK.json` into each attempt's folder.

The time from a report's first step until that report is "between reports".
"""

import json
import sys
import traceback

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

COPIES = {"tolist", "numpy", "cpu", "tensor", "new_tensor", "as_tensor"}  # the last three are from unpinned memory
counts = {"between_reports": [], "in_reports": 0, "steps": 0, "reports": 0}
phase = None


def note(name):
    if phase == "between_reports":
        frames = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
        caller = next(frame for frame in reversed(frames) if "/torch/" not in frame.filename)
        counts[phase].append(f"{name} at {caller.filename}:{caller.lineno}")
    elif phase == "in_reports":
        counts[phase] += 1


class Copies(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in COPIES:
            note(function.__name__)
        return function(*args, **kwargs or {})


class DependsOnValues(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        depends = torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags
        if operator.name().startswith(("aten::index.", "aten::index_put")):
            depends = any(index is not None and index.dtype == torch.bool for index in args[1])
        if depends:
            note(operator.name())
        return operator(*args, **kwargs or {})


def install():
    from sweeper.training.loop import TrainingLoop
    from sweeper.training.reporting import Reporter
    from sweeper.training.step import Stepper

    train, step, report_steps = TrainingLoop.train, Stepper.step, Reporter.report_steps

    def counted_step(stepper):
        global phase
        phase = "between_reports"
        counts["steps"] += 1
        return step(stepper)

    def counted_report(reporter):
        global phase
        phase = "in_reports"
        counts["reports"] += 1
        report_steps(reporter)
        phase = None

    def counted_train(loop):
        with Copies(), DependsOnValues():
            order = train(loop)
        (loop.trial.folder.path / f"reads-{loop.trial.ranks.rank}.json").write_text(json.dumps(counts))
        return order

    TrainingLoop.train, Stepper.step, Reporter.report_steps = counted_train, counted_step, counted_report
    sys.modules[Reporter.__module__].REPORT_EVERY_SECONDS = 3600  # however slow this machine is
