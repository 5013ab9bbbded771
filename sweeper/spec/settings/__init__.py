"""Every setting, declared and documented once, in a module for each section. docs/spec.md is generated from them."""

from sweeper.spec.settings.data import SPLITS, Data, HubSource, Role, TemplateRole
from sweeper.spec.settings.measure import Measure, RewardPart
from sweeper.spec.settings.model import Model
from sweeper.spec.settings.resources import Resources, Slurm
from sweeper.spec.settings.study import Spec
from sweeper.spec.settings.sweep import Generation, Sweep
from sweeper.spec.settings.train import Train, alpha_of, names_or_pattern, target_patterns
from sweeper.spec.settings.wandb import Wandb

__all__ = [
    "SPLITS",
    "Data",
    "Generation",
    "HubSource",
    "Measure",
    "Model",
    "Resources",
    "RewardPart",
    "Role",
    "Slurm",
    "Spec",
    "Sweep",
    "TemplateRole",
    "Train",
    "Wandb",
    "alpha_of",
    "names_or_pattern",
    "target_patterns",
]
