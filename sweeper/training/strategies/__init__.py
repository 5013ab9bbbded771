"""An engine for each strategy in `spec/strategies.py`: how the ranks share a model, its optimiser and their files."""

from sweeper.spec.trial import TrialSettings
from sweeper.training.strategies.engine import Engine
from sweeper.training.strategies.flat import FlatEngine
from sweeper.training.strategies.fsdp import FsdpEngine
from sweeper.training.strategies.unsharded import UnshardedEngine
from sweeper.training.strategies.zero import ZeroEngine

ENGINES: dict[str, type[Engine]] = {
    "ddp": UnshardedEngine,
    "layers": UnshardedEngine,
    "fsdp": FsdpEngine,
    "zero2": ZeroEngine,
    "zero3": ZeroEngine,
}


def engine_class(settings: TrialSettings) -> type[Engine]:
    if settings.strategy.is_whole and not settings.trains_base:
        return FlatEngine
    return ENGINES[settings.strategy.name]
