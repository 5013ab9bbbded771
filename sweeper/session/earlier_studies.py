"""The studies that `sweep.learn_from` names."""

from sweeper.errors import InputError, suggest
from sweeper.search.trials import Earlier, curve
from sweeper.spec.settings import Spec
from sweeper.store.database import Database
from sweeper.store.studies import find_study, main_studies
from sweeper.wording import Say


def earlier_studies(spec: Spec, database: Database, used_before: list[str], say: Say) -> list[Earlier]:
    """The study goes on without one that it `used_before`, and that has since been deleted."""
    found = []
    for name in dict.fromkeys(spec.sweep.learn_from):
        if name == spec.study:
            raise InputError(
                f"sweep.learn_from names {name}, which is this study. Remove it, or set another study name."
            )
        if (store := find_study(database, name)) is None:
            hint = suggest(name, (each.name for each in main_studies(database)))
            fault = f"sweep.learn_from: no study called {name} in {database.shown}. {hint}".strip()
            if name not in used_before:
                raise InputError(fault)
            say(f"{fault} Going on without it.")
            continue
        with store.read() as reader:
            theirs, trials = reader.study.spec, reader.trials()
        if not set(theirs.space) & set(spec.space):
            raise InputError(
                f"sweep.learn_from: {name} searched none of {', '.join(spec.space) or 'this study'}. Remove it."
            )
        if any(curve(theirs, trial) for trial in trials):
            found.append(Earlier(theirs, trials))
        else:
            say(f"sweep.learn_from: {name} has no scores yet. Going on without it.")
    return found
