"""Reads the studies that `sweep.learn_from` names."""

from sweeper.errors import InputError, suggest
from sweeper.search.trials import Earlier, curve
from sweeper.spec.settings import Spec
from sweeper.store.database import Database
from sweeper.store.studies import find_study, main_studies
from sweeper.wording import Say


def earlier_studies(spec: Spec, database: Database, used_before: list[str], say: Say) -> list[Earlier]:
    """Returns those that have scores to learn from.

    The study goes on without one that it `used_before`, and that has since been deleted.
    """
    earlier = []
    for name in dict.fromkeys(spec.sweep.learn_from):
        if name == spec.study:
            raise InputError(
                f"sweep.learn_from names {name}, which is this study. Remove it, or set another study name."
            )
        store = find_study(database, name)
        if store is None:
            hint = suggest(name, (other.name for other in main_studies(database)))
            fault = f"sweep.learn_from: no study called {name} in {database.shown}. {hint}".strip()
            if name not in used_before:
                raise InputError(fault)
            say(f"{fault} Going on without it.")
            continue
        with store.read() as reader:
            earlier_spec = reader.study.spec
            trials = reader.trials()
        if not set(earlier_spec.space) & set(spec.space):
            raise InputError(
                f"sweep.learn_from: {name} searched none of {', '.join(spec.space) or 'this study'}. Remove it."
            )
        if any(curve(earlier_spec, trial) for trial in trials):
            earlier.append(Earlier(earlier_spec, trials))
        else:
            say(f"sweep.learn_from: {name} has no scores yet. Going on without it.")
    return earlier
