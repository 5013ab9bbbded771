"""`final`: the winner's recipe, trained once on every row but the test set's, and exported."""

import functools
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.api.export import wanted_trial
from sweeper.api.study import Study, open_study
from sweeper.api.submit import submit_command
from sweeper.errors import InputError
from sweeper.exporting.choice import Choice, choose_final, refuse_past_limit, refuse_worse_than_untuned
from sweeper.exporting.delivery import Delivery, checked_options
from sweeper.session import final as final_run
from sweeper.session.final import test_set
from sweeper.session.preflight import set_up_stored
from sweeper.session.stored_spec import stored_spec, stored_variant_spec
from sweeper.session.studies import forget_ended_jobs
from sweeper.spec.loading import Overrides, SpecSource, assignments
from sweeper.store.records import TrialRecord, VariantRecord
from sweeper.store.views import Trial, scores_of
from sweeper.tracking.terminal import Screen


@dataclass(frozen=True)
class _Recipe:
    """Holds the trial whose hyperparameters are trained again."""

    study: Study
    variant: VariantRecord
    record: TrialRecord
    trial: Trial
    is_named: bool  # then the user has chosen it, whatever it scores


def final(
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
    submit: bool = False,
    overrides: Overrides = (),
    storage: str | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Trains the recipe of the winner, or of the given `trial`, on all rows but the test set's, and exports it.

    The same call continues after a kill, and a model that has been trained is only exported again. With `submit`, it
    hands all that to Slurm, and returns the job's id.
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
    _refuse_other_rows(study, overrides)
    recipe = _recipe(study, trial, prefer)
    model = [study.store.uid, recipe.trial.number, "final"]
    delivery = Delivery(folder=Path(folder).absolute(), options=options, variant=recipe.variant, model=model)
    if submit:
        return {"job": _submit(recipe, delivery, prefer, llama_cpp)}
    return delivery.run(functools.partial(_train, recipe, overrides, quiet))


def _refuse_other_rows(study: Study, overrides: Overrides) -> None:
    _, is_same_data = stored_spec(study.record(), None, overrides)
    if not is_same_data:
        raise InputError(
            "final trains on the study's own tokens, which --set cannot change. To train the recipe on other data, "
            "export the winner, edit the sweep.yaml in its folder, and run that."
        )


def _recipe(study: Study, number: int | None, prefer: str | None) -> _Recipe:
    trial = wanted_trial(study, number, prefer)
    if trial.state != "complete":
        raise InputError(f"Trial {trial.number} is {trial.state}. Only a complete trial's recipe is trained again.")
    snapshot = study.snapshot()
    record = snapshot.trials[trial.number]
    variant = snapshot.study.variant(record.variant)
    if number is None:
        refuse_worse_than_untuned(variant, trial.number, scores_of(record))
    return _Recipe(study, variant, record, trial, is_named=number is not None)


def _train(recipe: _Recipe, overrides: Overrides, quiet: bool) -> Choice:
    store = recipe.study.store
    variant = recipe.variant
    forget_ended_jobs(store.database)
    store.database.refuse_if_held()
    with Screen(None if quiet else sys.stdout, noun="Run") as screen:
        setup = set_up_stored(stored_variant_spec(variant, overrides), variant, screen.say, purpose="train")
        run = final_run.train(store, variant, recipe.record, setup, screen)
        if not recipe.is_named:
            refuse_past_limit(variant, recipe.trial, run)
        test = test_set.score(setup, variant.key, final=run.weights, winner=recipe.trial.weights, say=screen.say)
    return choose_final(store, variant, recipe.trial, run, test)


def _submit(recipe: _Recipe, delivery: Delivery, prefer: str | None, llama_cpp: str | os.PathLike[str] | None) -> str:
    """Checks all that needs no GPU, fetches the model, and submits the same command."""
    options = delivery.options
    if options.push_to_hub:
        raise InputError("A job may have no network. Once it has ended, run this without --submit to upload the model.")
    delivery.check()
    spec = stored_variant_spec(recipe.variant, options.overrides)
    set_up_stored(spec, recipe.variant, lambda line: None, purpose="submit")

    arguments = ["final", recipe.study.name, str(delivery.folder)]
    if recipe.is_named:
        arguments += ["--trial", str(recipe.trial.number)]
    if prefer:
        arguments += ["--prefer", prefer]
    if options.merge:
        arguments.append("--merge")
    if options.llama_cpp:
        arguments += ["--format", "gguf", "--quantize", options.quantization]
    if llama_cpp:
        arguments += ["--llama-cpp", str(Path(llama_cpp).expanduser().absolute())]
    arguments += [f"--set={setting}" for setting in assignments(options.overrides)]
    return submit_command(spec, recipe.study.store.database, arguments)
