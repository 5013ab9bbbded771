"""Converts a recipe of Hugging Face's alignment handbook, which is a TRL config with its own keys for the data.

A recipe with `dataset_mixture` is for the handbook's `sft.py`, `dpo.py` or `orpo.py`, which leave the rest to TRL. One
with `dataset_mixer` is for its older `run_*.py`, which prepare the rows themselves.
"""

from sweeper.importers import trl, trl_objective
from sweeper.importers.config import Config
from sweeper.importers.draft import Draft
from sweeper.importers.handbook import mixtures
from sweeper.importers.shared import datasets

_DATA_KEYS = ("dataset_mixture", "dataset_mixer", "dataset_splits", "dataset_configs", *trl.DATA_KEYS)
_CHATML_TOKENS = ["<|im_start|>", "<|im_end|>"]


def convert(draft: Draft, config: Config) -> None:
    trl_objective.refuse_other_trainers(config)
    if config.has("dataset_mixture"):
        _with_mixture(draft, config)
    else:
        _with_mixer(draft, config)
    trl.finish(draft, config)


def _with_mixture(draft: Draft, config: Config) -> None:
    if draft.given_data:
        columns = datasets.carry_given_data(draft, config, _DATA_KEYS)
        held_out_in = config
    else:
        held_out_in = mixture = config.section("dataset_mixture")
        train = mixtures.read_mixture(draft, mixture)
        datasets.carry_datasets(draft, train, [])
        columns = mixtures.listed_columns(mixture) or draft.data.columns(train[0].sources[0])
        mixture.skip("seed", "test_split_size")
        draft.lose_unread(mixture)
        config.skip("dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split")
    trl_objective.carry_objective(draft, config, columns)
    trl.carry_trainer(draft, config, columns)
    datasets.carry_held_out(draft, held_out_in, "test_split_size")
    if draft.objective != "sft":
        return
    if "model.chat_template" not in draft.settings and (columns is None or "messages" in columns):
        draft.assume(
            "The model is taken to have a chat template. If it has none, the handbook used ChatML: "
            "set model.chat_template to chatml."
        )
    if config.switch("packing"):
        trl.carry_packing(draft, config, default_strategy="bfd")


def _with_mixer(draft: Draft, config: Config) -> None:
    if draft.given_data:
        columns = datasets.carry_given_data(draft, config, _DATA_KEYS)
    else:
        train, evaluation = mixtures.read_mixer(draft, config)
        datasets.carry_datasets(draft, train, evaluation)
        columns = draft.data.columns(train[0].sources[0])
    trl_objective.carry_objective(draft, config, columns)
    if columns is None and draft.objective == "sft":
        columns = [_sft_column(draft, config)]
    trl.carry_trainer(draft, config, columns, adds_bos=True)
    datasets.carry_held_out(draft, config, "test_split_size")
    if "text" not in draft.settings.get("data.columns", {}):
        _chats_of_older_scripts(draft, config)
    if draft.objective == "dpo" and not config.has("optim"):
        draft.lose(config, "optim", "the handbook's default for DPO is RMSprop, and sweeper uses AdamW.")
    if draft.objective == "sft" and config.switch("packing", default=True):
        draft.assume("A recipe with dataset_mixer is taken to have packed its examples, as the handbook's scripts did.")
        trl.carry_packing(draft, config, default_strategy="wrapped")


def _sft_column(draft: Draft, config: Config) -> str:
    """Returns the column of rows that are not here. Continued pretraining has a script of its own, but no key."""
    if config.has("text_column") or {"cpt", "pretraining"} & trl_objective.words_of_run(config):
        column = config.text("text_column", "text")
        draft.assume(f"The recipe is for continued pretraining, on the column {column}.")
        return column
    return "messages"


def _chats_of_older_scripts(draft: Draft, config: Config) -> None:
    """Carries over, or lists, what the older scripts did to conversations without being asked."""
    draft.settings.pop("data.format", None)  # They put every row in the chat template.
    template = draft.settings.get("model.chat_template")
    if template is None:
        draft.assume(
            "The model is taken to have a chat template. If it has none, the handbook used Zephyr's: "
            "give that as model.chat_template."
        )
    elif draft.objective == "sft" and _CHATML_TOKENS[0] in template:
        draft.set("model.added_tokens", _CHATML_TOKENS, "the handbook gave the tokenizer ChatML's tokens")
    has_system_turn = template is None or "system" in template or _CHATML_TOKENS[0] in template
    if config.switch("auto_insert_empty_system_msg", default=True) and has_system_turn:
        why = "a chat without a system turn gets no empty one, so it is trained as it is served."
        draft.lose(config, "auto_insert_empty_system_msg", why)
    if draft.objective in ("sft", "dpo") and not draft.given_data:
        draft.lose(config, "dataset_mixer", "rows that hold HumanEval's problems are not left out.")
