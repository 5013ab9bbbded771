"""Works out which of TRL's trainers a config is for, which the file does not say."""

import re
from pathlib import Path

from sweeper.importers.config import Config
from sweeper.importers.draft import Draft
from sweeper.spec.values import Positive

TRAINERS = ("sft", "dpo", "orpo", "reward", "grpo")
# What each of these keys turns on, which sweeper cannot train.
_REFUSED = {
    "normalize_advantages": "RLOO", "reward_clip_range": "RLOO",
    "reward_model_path": "PPO or online DPO", "desirable_weight": "KTO", "undesirable_weight": "KTO",
    "cpo_alpha": "CPO", "simpo_gamma": "SimPO", "teacher_model_name_or_path": "distillation",
}  # fmt: skip
# The file does not name the command that it was for, but these keys belong to one.
_TRAINER_KEYS = {
    "grpo": ("reward_funcs", "num_generations", "reward_model_name_or_path", "reward_weights"),
    "reward": ("center_rewards_coefficient",),
    "sft": ("packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss", "max_seq_length"),
    "dpo": ("precompute_ref_log_probs", "label_smoothing", "f_divergence_type", "sync_ref_model", "loss_weights"),
}
_LOSSES = {"sft": ("nll", "chunked_nll"), "dpo": ("sigmoid", "ipo")}
_OTHER_TRAINERS = {"kto", "rloo", "ppo", "cpo"}
_RUN_NAMES = ("output_dir", "hub_model_id", "run_name")


def refuse_other_trainers(config: Config) -> None:
    for key, method in _REFUSED.items():
        if config.has(key):
            raise config.cannot_train(key, method, f"It has {', '.join(TRAINERS)}.")


def carry_objective(draft: Draft, config: Config, columns: list[str] | None) -> None:
    losses = config.names("loss_type")
    objective = draft.requested_objective
    if objective is None:
        objective, why = _objective_by_keys(config, losses) or _objective_by_name(config) or _likeliest(config, columns)
        if objective == "grpo":  # RLOO has the same keys, so a file that is named for it is refused
            _objective_by_name(config)
        draft.assume(f"The config is for TRL's {objective} trainer, {why}. If it is not, give --objective.")
    draft.set("train.objective", objective)
    if objective != "grpo":
        _refuse_other_losses(config, objective, losses)
    if objective in ("dpo", "orpo"):
        draft.set("train.beta", config.get("beta", Positive, 0.1))
    if objective == "dpo":
        draft.set("train.dpo_loss", losses[0] if losses else "sigmoid")


def _refuse_other_losses(config: Config, objective: str, losses: list[str]) -> None:
    known = _LOSSES.get(objective, ())
    if len(losses) > 1 or not set(losses).issubset(known):
        fix = f"For {objective} it has {' and '.join(known) or 'no choice of loss'}."
        raise config.cannot_train("loss_type", f"the loss {' with '.join(losses)}", fix)


def _objective_by_keys(config: Config, losses: list[str]) -> tuple[str, str] | None:
    """Returns the objective and the reason, if a key belongs to only one trainer."""
    if config.text("lora_task_type") == "SEQ_CLS":
        return "reward", "by its lora_task_type"
    for objective, trainer_keys in _TRAINER_KEYS.items():
        for key in trainer_keys:
            if config.has(key):
                return objective, f"by its {key}"
    if not losses:
        return None
    if losses[0] in (*_LOSSES["sft"], "dft"):
        return "sft", "by its loss_type"
    return "dpo", "by its loss_type"


def _objective_by_name(config: Config) -> tuple[str, str] | None:
    """Returns the objective and the reason, if the file's name has that of only one trainer."""
    words = _words(Path(config.document.name).stem)
    for word in sorted(words):
        _refuse_if_other_trainer(config, word, "name")
    objectives = words.intersection(TRAINERS)
    if len(objectives) == 1:
        return objectives.pop(), "by its name"
    return None


def _likeliest(config: Config, columns: list[str] | None) -> tuple[str, str]:
    """Returns the likeliest objective and the reason, where neither the keys nor the file's name settle it."""
    if config.has("beta"):
        return _objective_by_run(config, ("dpo", "orpo")) or ("dpo", "by its beta")
    if columns is None and config.has("max_prompt_length"):
        return _objective_by_run(config, ("dpo", "orpo")) or ("dpo", "by its max_prompt_length")
    if columns is None:
        return _objective_by_run(config, ("sft", "dpo", "orpo")) or ("sft", "since nothing in it says otherwise")
    if "chosen" in columns and "rejected" in columns:
        candidates = ("dpo", "orpo", "reward", "sft") if "messages" in columns else ("dpo", "orpo", "reward")
        return _objective_by_run(config, candidates) or ("dpo", "by the data's columns")
    return "sft", "by the data's columns"


def _objective_by_run(config: Config, candidates: tuple[str, ...]) -> tuple[str, str] | None:
    """Returns the candidate that the file's folder or the run is named for, as in `orpo/config_full.yaml`."""
    words_by_place = {"folder": {config.document.folder.name.lower()}}
    words_by_place |= {key: _words_of(config, key) for key in _RUN_NAMES}
    for place, words in words_by_place.items():
        named = words & {*candidates, *_OTHER_TRAINERS}
        if len(named) == 1:
            objective = named.pop()
            _refuse_if_other_trainer(config, objective, place)
            return objective, f"by its {place}"
    return None


def _refuse_if_other_trainer(config: Config, trainer: str, place: str) -> None:
    if trainer in _OTHER_TRAINERS:
        raise config.document.error(
            (), f"by its {place} this is for {trainer}, which sweeper cannot train. If it is not, give --objective."
        )


def words_of_run(config: Config) -> set[str]:
    """Returns the words in the names of the file, of its folder and of its run."""
    words = _words(f"{config.document.folder.name} {Path(config.document.name).stem}")
    return words.union(*(_words_of(config, key) for key in _RUN_NAMES))


def _words_of(config: Config, key: str) -> set[str]:
    return _words(Path(str(config.values.get(key) or "")).name)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.lower()))
