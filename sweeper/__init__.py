"""Hyperparameter search for LLM fine-tuning.

The public names load on first use, so that `import sweeper` costs a training script nothing.
"""

import importlib
from typing import Any

_HOMES = {
    "run": "sweeper.api.run",
    "resume": "sweeper.api.run",
    "smoke": "sweeper.api.smoke",
    "plan": "sweeper.api.plan",
    "submit": "sweeper.api.submit",
    "confirm": "sweeper.api.confirm",
    "score": "sweeper.api.score",
    "export": "sweeper.api.export",
    "final": "sweeper.api.final",
    "evaluate": "sweeper.api.evaluate",
    "compare": "sweeper.api.compare",
    "open_study": "sweeper.api.study",
    "Study": "sweeper.api.study",
    "params": "sweeper.client.script",
    "report_metrics": "sweeper.client.script",
    "checkpoint_dir": "sweeper.client.script",
    "last_checkpoint": "sweeper.client.script",
    "SweeperCallback": "sweeper.client.callback",
    "SweeperError": "sweeper.errors",
    "InputError": "sweeper.errors",
    "RunError": "sweeper.errors",
    "Interrupted": "sweeper.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sweeper' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
