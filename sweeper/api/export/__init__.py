"""`export`: a trial's weights in a folder that can be shipped."""

import json
import shutil
import sys
import uuid
from pathlib import Path
from typing import Any

from sweeper.api.export import generation, hub
from sweeper.api.study import Study, open_study
from sweeper.driver.tools import run_tool
from sweeper.errors import InputError, RunError
from sweeper.results.card import Merged, model_card
from sweeper.session.inputs import locate_model
from sweeper.session.preflight import set_up
from sweeper.session.stored_spec import stored_spec
from sweeper.spec.loading import Overrides, SpecSource, as_written
from sweeper.spec.loading.document import to_yaml
from sweeper.spec.objectives import SFT
from sweeper.spec.settings import Resources, Train
from sweeper.store.records import StudyRecord
from sweeper.store.studies import require_study
from sweeper.store.views import Trial

SHOWN_ANSWERS = 3
_SPEC_FILE = "sweep.yaml"
_UNSENT_FILE = ".not-uploaded.json"  # marks an export whose upload the same command may take up again
_FOR_ONE_TRIAL = {"metric", "direction", "evaluate_at", "select", "generation", "checkpoint_every", "stall_timeout"}


def export(
    name: SpecSource | Study,
    folder: str | Path,
    *,
    trial: int | None = None,
    prefer: str | None = None,
    merge: bool = False,
    push_to_hub: str | None = None,
    overrides: Overrides = (),
    storage: str | None = None,
) -> dict[str, Any]:
    """The folder appears whole or not at all. Nothing is uploaded without `push_to_hub`."""
    study, folder = open_study(name, storage, overrides=overrides), Path(folder).absolute()
    if prefer is not None and trial is not None:
        raise InputError("Give --trial or --prefer, not both.")
    chosen = _chosen(study, trial, prefer)
    record = _record_of(study, chosen)
    spec = record.spec
    if merge and spec.train.method == "full":
        raise InputError("This study tuned every weight, so there is nothing to merge. Leave out --merge.")
    merge = merge or (spec.train.task.has_head and spec.train.method == "lora")  # `pipeline` needs the labels' config
    unsent, asked = folder / _UNSENT_FILE, [record.uid, chosen.number, merge]
    earlier = json.loads(unsent.read_text()) if push_to_hub and unsent.is_file() else {}
    if earlier.get("asked") != asked and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not an empty folder. Name a new one.")
    repository = push_to_hub and hub.create_repository(push_to_hub)  # before any work: it may be refused
    done = earlier.get("done") or _write(study, chosen, folder, merge, overrides, repository or folder.name)
    if repository:
        unsent.write_text(json.dumps({"asked": asked, "done": done}))
        base = spec.built_in()[0].name
        # The spec names this machine's files.
        hub.upload(folder, repository, (_SPEC_FILE, _UNSENT_FILE), base if base.startswith("/") else None)
        unsent.unlink()
    return done | {"pushed_to": repository}


def _write(study: Study, chosen: Trial, folder: Path, merge: bool, overrides: Overrides, name: str) -> dict[str, Any]:
    spec = (record := _record_of(study, chosen)).spec
    weights, (scores, answers) = Path(chosen.weights or ""), _results_of_weights(study, chosen)
    generation.check_weights(weights, f"Remove {weights}, and {_train_again(study, chosen)}")
    partial, merged = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}"), None
    try:
        if merge:
            merged = _merge(record, overrides, weights, scores, partial)
        else:
            partial.mkdir(parents=True)
            for file in filter(Path.is_file, weights.iterdir()):
                shutil.copyfile(file, partial / file.name)  # without its mode, so that the user's umask holds
        usage, chat = generation.finish(partial, record, name)
        verdict = study.verdict() if chosen.number == _winner(study) else None
        card = model_card(record, chosen, scores, verdict, merged, usage, chat)
        (partial / "README.md").write_text(card, encoding="utf-8")
        (partial / _SPEC_FILE).write_text(_final_spec(record, chosen), encoding="utf-8")
        if folder.exists():  # it may be a mount, or someone's working directory
            for path in partial.iterdir():
                shutil.move(path, folder)
        else:
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return {
        "folder": str(folder),
        "trial": chosen.number,
        "eval_loss": scores["eval_loss"],
        "merged_eval_loss": merged.scores["eval_loss"] if merged else None,
        "metric": spec.sweep.metric,
        "value": scores[spec.sweep.metric],
        "merged_value": merged.scores[spec.sweep.metric] if merged else None,
        "merged_into": merged.base if merged else None,
        "samples": _samples(study, chosen, merged.answers if merged else answers),
    }


def _winner(study: Study) -> int | None:
    """None where every trial is past a limit. One can still be exported by its number."""
    return (study.status()["best"] or {}).get("number")


def _record_of(study: Study, trial: Trial) -> StudyRecord:
    """With its variant's model and data."""
    with study.store.read() as reader:
        return reader.study.of(reader.trial(trial.number).variant)


def _samples(study: Study, trial: Trial, answers: list[str]) -> list[dict[str, str]]:
    with study.store.read() as reader:
        pairs = zip(reader.of(reader.trial(trial.number).variant).questions()[:SHOWN_ANSWERS], answers, strict=False)
    return [{"prompt": asked.prompt, "reference": asked.reference, "output": answer} for asked, answer in pairs]


def _results_of_weights(study: Study, trial: Trial) -> tuple[dict[str, Any], list[str]]:
    """Their scores and answers. Where a trial's own were not kept, `confirm` gave it those of another seed's run."""
    record, weights = study.record(), Path(trial.weights or "")
    if weights.is_relative_to(record.folder.confirm):
        study = Study(require_study(study.store.database, f"{record.name}/confirm"))
        trial = next(run for run in study.trials() if run.weights == trial.weights)
    with study.store.read() as reader:
        answers = reader.examples(trial.number, trial.selected_at).answers
    losses = {"eval_loss": trial.eval_loss} | (
        {} if study.spec.train.task.has_head else {"perplexity": trial.perplexity}
    )
    return losses | trial.metrics, answers


def _merge(record: StudyRecord, overrides: Overrides, weights: Path, scores: dict[str, Any], into: Path) -> Merged:
    here = stored_spec(record, None, overrides)[0]
    # Merging needs one process, so it runs wherever the study's folder is, with or without its GPUs.
    anywhere = {"devices": here.resources.devices if overrides else "auto", "devices_per_trial": "all"}
    here = here.with_settings({"resources": Resources.model_validate(anywhere)})
    setup = set_up(here, Path(record.workdir), record, lambda line: print(line, file=sys.stderr), True, "merge")
    task, base = {"weights": str(weights), "split": "eval"}, "original"
    is_quantised = here.built_in()[0].quantization != "none"
    # A preference is measured against the quantised model, and a head should keep the very scores that it had.
    if "quantization_config" in locate_model(here, record).config or (is_quantised and here.train.task is not SFT):
        base = "dequantised"
    elif is_quantised:
        # The adapter learnt to make up for the rounding of its base, so it may do worse on the exact weights.
        exact = run_tool(setup, task | {"quantization": "none"}).metrics
        if here.objective.rank(exact) < here.objective.rank(scores):
            task, scores = task | {"quantization": "none"}, exact
        else:
            base = "dequantised"
    written = run_tool(setup, task | {"into": str(into)})
    found = written.metrics
    if not found["eval_loss"] <= 1.25 * scores["eval_loss"] + 0.05:
        raise RunError(
            f"Merging would raise eval_loss from {scores['eval_loss']:.4f} to {found['eval_loss']:.4f}, which is more "
            "than rounding. Nothing was written. Export the adapter instead: leave out --merge."
        )
    return Merged(found, base, (written.details or {}).get("answers", []))


def _chosen(study: Study, number: int | None, prefer: str | None) -> Trial:
    if not study.spec.kind.keeps_weights:
        raise InputError(
            "This study ran your own script, so there is nothing to export. sweeper best shows its folder."
        )
    chosen = study.best(prefer) if number is None or number == _winner(study) else study.trial(number)
    if chosen.state != "complete":
        raise InputError(f"Trial {chosen.number} is {chosen.state}. Only a complete trial has weights.")
    again = (trial for trial in study.trials() if trial.retry_of == chosen.number and trial.weights)
    if (found := chosen if chosen.weights else next(again, None)) is None:
        raise InputError(
            f"The weights of trial {chosen.number} were not kept. To get them, {_train_again(study, chosen)}"
        )
    return found


def _train_again(study: Study, trial: Trial) -> str:
    return f"train it again: sweeper retry {study.argument} {trial.number} && sweeper resume {study.argument}"


def _final_spec(record: StudyRecord, trial: Trial) -> str:
    spec = record.spec
    written = as_written(spec)
    values = {name: value for name, value in written.items() if name not in ("study", "output_dir", "search")}
    if not spec.built_in()[0].name.startswith("/"):
        values["model"]["revision"] = record.model_commit
    for name, measure in spec.metrics.items():
        values["metrics"][name] |= {"scorer": measure.scorer_from(Path(record.workdir))} if measure.scorer else {}
    values["data"].pop("max_train_examples", None)  # it kept the trials short
    values["train"] = written["train"] | {
        name: value for name, value in trial.params.items() if name in Train.model_fields
    }
    values["sweep"] = {name: value for name, value in written["sweep"].items() if name in _FOR_ONE_TRIAL}
    head = f"# Trial {trial.number}'s recipe. With no search, `sweeper run` trains it once: point data.train at more.\n"
    return head + to_yaml({"study": f"{spec.study[:80]}-final", **values})
