"""Migrates the rows of a store: every key is written out, with the value that the study has been running on."""

import copy
import json
from typing import Any

from sqlalchemy import Connection, column, insert, select, table, update

from sweeper.migrations.to_format_2 import answers
from sweeper.spec.settings import Measure, Spec
from sweeper.store import schema

Body = dict[str, Any]

# What format 1 lacks, with the values that format 1b took for it.
_SETTINGS: Body = {
    "resumable": False,
    "metrics": {},
    "model": {"adapter": None, "chat_template_args": {}},
    "data": {"system": None, "encoding": "auto", "header": True, "overlap": "keep"},
    "train": {
        "objective": "sft",
        "max_steps": None,
        "modules_to_save": [],
        "neftune_noise_alpha": None,
        "beta": 0.1,
        "dpo_loss": "sigmoid",
        "rewards": {},
        "group_size": 8,
        "temperature": 1.0,
        "grpo_loss": "dapo",
        "class_weights": "none",
    },
    "resources": {"trials_per_device": "auto", "compile": "auto"},
    "sweep": {
        "budget": None,
        "other_metrics": {},
        "limits": {},
        "learn_from": [],
        "first_is_reference": False,
        "keep_parked": 16,
        "generation": {"samples": 8, "probe_prompts": 32},
    },
}
_STUDY: Body = {
    "spare": 0,
    "budget": None,
    "trials_from": "default",
    "loss_sets": {},
    "scored_with": {},
    "untuned_asked": 0,
    "variants": {},
    "faults": {},
    "eval_rows": None,
    "place": None,
    "test": None,
    "homes": {},
    "written_limits": "",
    "full_group_size": None,
    "data_warnings": [],  # they are read from the study's folder, when that is migrated
}
_TRIAL: Body = {
    "variant": "",
    "weight": 1.0,
    "enqueued": False,
    "optuna_attrs": {},
    "lost_seconds": 0.0,
    "lost_progress": 0.0,
    "may_redo": 0.0,
    "cut_at": [],
    "parked": False,
    "parked_at": 0.0,
    "checkpointed_share": 1.0,
    "unpacked": False,
    "compiled": False,
    "crashed_compiled": False,
    "started": {"unpacked": False},
    "finished": {"selected_at": None},
    "checkpoint": {"cost": None, "weights": None, "unevaluated": False},
}
# The defaults of both releases that format 2 has changed.
_OLD_DEFAULTS: Body = {
    "data.eval": 0.1,
    "data.test": None,
    "data.max_length": 1024,
    "data.too_long": "truncate",
    "data.overlap": "keep",
    "sweep.generation.max_new_tokens": 128,
}
_OLD_LEARNING_RATES = {("dpo", "lora"): 2e-5, ("dpo", "full"): 1e-6, ("orpo", "lora"): 1e-4, ("orpo", "full"): 8e-6}


def migrate_store(connection: Connection) -> None:
    studies = schema.studies
    for uid, text in connection.execute(select(studies.c.uid, studies.c.body)).all():
        study = _study(json.loads(text))
        connection.execute(update(studies).where(studies.c.uid == uid).values(body=json.dumps(study)))
        _claim_optuna_study(connection, study)
        _migrate_trials(connection, uid)
    _name_bare_losses(connection)
    answers.migrate(connection)


def _migrate_trials(connection: Connection, uid: str) -> None:
    trials = schema.trials
    query = select(trials.c.number, trials.c.body).where(trials.c.study == uid)
    for number, text in connection.execute(query).all():
        trial = _trial(json.loads(text))
        row = update(trials).where(trials.c.study == uid, trials.c.number == number)
        connection.execute(row.values(body=json.dumps(trial)))


def _name_bare_losses(connection: Connection) -> None:
    """Puts the examples' losses under their key. They were a bare list where an evaluation found nothing else."""
    losses = schema.points.c.example_losses
    rows = update(schema.points).where(losses.startswith("["))
    connection.execute(rows.values(example_losses='{"losses": ' + losses + "}"))


def _claim_optuna_study(connection: Connection, study: Body) -> None:
    """Marks Optuna's study as ours, unless it was deleted through Optuna, and its id given to another."""
    studies = table("studies", column("study_id"), column("study_name"))
    attributes = table("study_system_attributes", column("study_id"), column("key"), column("value_json"))
    name = connection.scalar(select(studies.c.study_name).where(studies.c.study_id == study["optuna_id"]))
    if name == study["name"]:
        owner = {"study_id": study["optuna_id"], "key": "sweeper:uid", "value_json": json.dumps(study["uid"])}
        connection.execute(insert(attributes).values(owner))


def _fill(body: Body, missing: Body) -> None:
    """Adds the keys that `body` lacks, at any depth. A section that is null, such as a script's `model`, stays so."""
    for key, value in missing.items():
        if key not in body:
            body[key] = copy.deepcopy(value)
        elif isinstance(body[key], dict):
            _fill(body[key], value or {})


def _study(study: Body) -> Body:
    _fill(study, _STUDY)
    settings = study["settings"]
    _fill(settings, _SETTINGS)
    for metric in settings["metrics"].values():
        _fill(metric, {"reward": None})
    # The store does not tell whether a study asked to publish its rows. One whose spec says so still does.
    settings["wandb"]["answers"] = False
    study["defaults"] = _keep_old_defaults(settings)
    for variant in study["variants"].values():
        _fill(variant["settings"], {"train": _SETTINGS["train"]})
        variant["defaults"] = _keep_old_defaults(variant["settings"])
        variant["data_warnings"] = []
    if study["parent"] is None:
        _fill_identity(study["identity"])
        _fill_fingerprints(study)
        if study["trials"] != settings["sweep"]["trials"]:
            study["trials_from"] = "flag"
    return study


def _keep_old_defaults(settings: Body) -> Body:
    """Returns the old defaults that hold for such a study, by dotted name."""
    data = settings["data"]
    train = settings["train"]
    if data is None:
        return {}
    defaults = dict(_OLD_DEFAULTS)
    if train["objective"] != "classification":  # what `format: auto` meant is now called `bare`
        defaults["data.format"] = "bare"
        if data["format"] == "auto":
            data["format"] = "bare"
    if train["learning_rate"] == _OLD_LEARNING_RATES.get((train["objective"], train["method"])):
        defaults["train.learning_rate"] = train["learning_rate"]
    return defaults


def _fill_identity(identity: Body) -> None:
    identity.setdefault("sweep.other_metrics", {})
    if "train.method" in identity and "train.objective" not in identity:
        for name in ("objective", "max_steps", "modules_to_save", "neftune_noise_alpha"):
            identity[f"train.{name}"] = _SETTINGS["train"][name]


def _fill_fingerprints(study: Body) -> None:
    """Notes each metric's fingerprint. Format 1 had none, and only built-in metrics without options."""
    from sweeper.metrics.scoring import fingerprint

    for name in Spec.model_validate(study["settings"]).measures_of("answers"):
        study["scored_with"].setdefault(name, fingerprint(Measure().model_copy(update={"kind": name})))


def _trial(trial: Body) -> Body:
    _fill(trial, _TRIAL)
    for span in trial["spans"]:
        _fill(span, {"count": trial["world_size"] or 1, "seat": 0, "most_neighbours": 0, "shared_seconds": 0.0})
    if trial["checkpoint"]:
        trial["checkpoint"].setdefault("seconds", trial["seconds"] - trial["lost_seconds"])
    return trial
