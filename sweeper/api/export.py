"""`export`: a trial's weights in a folder that can be shipped."""

import os
from pathlib import Path
from typing import Any

from sweeper.api.study import Study, open_study
from sweeper.errors import InputError
from sweeper.exporting.choice import choose
from sweeper.exporting.delivery import Delivery, checked_options
from sweeper.spec.loading import Overrides, SpecSource
from sweeper.store.views import Trial


def export(
    name: SpecSource | Study,
    folder: str | Path,
    *,
    trial: int | None = None,
    prefer: str | None = None,
    merge: bool = False,
    format: str = "safetensors",
    quantize: str | None = None,
    llama_cpp: str | os.PathLike[str] | None = None,
    push_to_hub: str | None = None,
    public: bool = False,
    overrides: Overrides = (),
    storage: str | None = None,
) -> dict[str, Any]:
    """Writes the winner, or the given `trial`, into a folder that appears whole or not at all.

    Nothing is uploaded without `push_to_hub`.
    """
    options = checked_options(
        merge=merge,
        format=format,
        quantize=quantize,
        llama_cpp=llama_cpp,
        push_to_hub=push_to_hub,
        public=public,
        overrides=overrides,
    )
    study = open_study(name, storage, overrides=overrides)
    choice = choose(study.store, wanted_trial(study, trial, prefer), is_named=trial is not None)
    model = [study.store.uid, choice.trial.number]
    delivery = Delivery(folder=Path(folder).absolute(), options=options, variant=choice.variant, model=model)
    return delivery.run(lambda: choice)


def wanted_trial(study: Study, number: int | None, prefer: str | None) -> Trial:
    """Returns trial `number`, or else the winner, of a study of the built-in trainer."""
    if prefer is not None and number is not None:
        raise InputError("Give --trial or --prefer, not both.")
    if not study.spec.kind.keeps_weights:
        raise InputError(
            f"{study.name} ran your own script, so sweeper cannot load its model. sweeper best shows its folder."
        )
    winner = study.snapshot().winner  # There is none if every trial is past a limit.
    if number is None or (winner is not None and number == winner.number):
        return study.best(prefer)
    return study.trial(number)
