"""The data of converted configs: the handbook's mixtures, `data_files`, and `--data` in their place."""

from pathlib import Path

import datasets
import pytest

from sweeper.spec.settings import HubSource
from tests.support import tiny
from tests.support.importing import AXOLOTL, CHAT, FACTORY, TRL, Converted, refusal, start_offline, texts_of

MODEL = {"model_name_or_path": "acme/base"}
CHATML = "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
PAIR = {"question": "Which?", "chosen": "this one", "rejected": "that one"}


@pytest.fixture(autouse=True)
def offline(in_scratch_folder, monkeypatch):
    start_offline(monkeypatch)


def mixture(*entries, **more):
    return MODEL | {"dataset_mixture": {"datasets": list(entries)} | more}


def write_texts(file, count=1):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    return tiny.write_jsonl(file, [{"text": f"{file} {number}"} for number in range(count)])


def test_a_mixture_trains_on_every_split_at_its_weight():
    entries = [
        {"id": "acme/a", "config": "en", "split": "train_sft", "columns": ["messages"], "weight": 0.25},
        {"id": "acme/a", "config": "en", "split": "test_sft", "columns": ["messages"]},
        {"id": "acme/b", "columns": ["messages"], "weight": 0.001},
        {"id": "acme/c", "columns": ["messages"], "weight": 0},
    ]
    made = Converted(mixture(*entries, test_split_size=0.05, seed=0) | {"chat_template": CHATML})
    assert made.data.train == [
        HubSource(hub="acme/a", config="en", split="train_sft[:25%]"),
        HubSource(hub="acme/a", config="en", split="test_sft"),
        HubSource(hub="acme/b", split="train[:1%]"),
    ]
    assert (made.data.eval, made.data.loss_on, made.model.chat_template) == (0.05, "all", CHATML)
    assert made.data.add_special_tokens is False
    assert made.lost == {"dataset_mixture.datasets", "dataset_mixture.datasets[2].weight"}


def test_a_local_mixture_is_counted_in_rows():
    entries = [{"id": write_texts("a.jsonl", 30), "config": "default", "weight": 0.125}]
    entries.append({"id": write_texts("b.jsonl", 7), "columns": ["text"]})
    made = Converted(mixture(*entries, test_split_size=2))
    assert texts_of(made.data) == [f"a.jsonl {n}" for n in range(3)] + [f"b.jsonl {n}" for n in range(7)]
    assert made.data.eval == 0.2


def test_a_mixer_takes_a_share_of_the_train_splits_and_all_of_the_test_split():
    splits = {"train_prefs": ["a", "b", "c", "d", "e"], "test_prefs": ["x", "y"]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": rows}) for name, rows in splits.items()})
    saved.save_to_disk("saved")
    made = Converted(MODEL | {"dataset_mixer": {"saved": 0.5}, "dataset_splits": list(splits), "packing": False})
    assert (texts_of(made.data), texts_of(made.data, "eval")) == (["a", "b"], ["x", "y"])


def test_what_the_older_scripts_did_unasked_is_carried_over_or_listed():
    recipe = MODEL | {"dataset_mixer": {"acme/a": 1.0, "acme/b": 1.0}, "dataset_configs": [None, "en"]}
    made = Converted(recipe | {"chat_template": CHATML, "preprocessing_num_workers": 12})
    assert made.data.train == [HubSource(hub="acme/a"), HubSource(hub="acme/b", config="en")]
    assert made.data.eval == HubSource(hub="acme/a", split="test")
    assert (made.model.added_tokens, made.data.loss_on) == (["<|im_start|>", "<|im_end|>"], "all")
    assert made.lost == {"dataset_mixer.acme/b", "auto_insert_empty_system_msg", "dataset_mixer", "packing"}


@pytest.mark.parametrize(
    ("more", "name", "objective"),
    [
        ({}, "config", "dpo"),
        ({"beta": 0.05}, "orpo/config", "orpo"),
        ({"beta": 0.05, "output_dir": "data/mine-orpo-7b"}, "config", "orpo"),
        ({"beta": 0.05, "output_dir": "data/after-sft"}, "config", "dpo"),
    ],
)
def test_a_recipes_trainer_is_told_by_its_columns_its_folder_or_its_run(more, name, objective):
    Path("orpo").mkdir()
    recipe = mixture({"id": "acme/a", "columns": ["chosen", "rejected"]}) | {"max_prompt_length": 64}
    made = Converted(recipe | more, name=name)
    assert (made.first.objective, made.data.max_prompt_length) == (objective, 64)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (mixture({"id": "acme/a", "weight": 2}), "datasets[0].weight is 2, but it is the share"),
        (mixture({"split": "train"}), "datasets[0].id is missing"),
        (mixture({"id": "acme/a"}) | {"beta": 0.1, "output_dir": "mine-kto"}, "by its output_dir this is for kto"),
        (MODEL | {"dataset_mixer": {"acme/a": 1}, "dataset_splits": ["dev"]}, "dataset_splits needs a split with"),
        (MODEL | {"dataset_mixer": {"acme/a": 1}, "dataset_configs": ["a", "b"]}, "has 2 names for 1 datasets"),
    ],
)
def test_a_recipe_that_cannot_be_read_is_refused_by_name(config, said):
    assert said in refusal(config)


@pytest.mark.parametrize("more", [{}, {"ds_type": "json", "split": "train"}, {"path": "rows"}])
def test_axolotls_data_files_are_the_source(more):
    for file in ("a.jsonl", "b.jsonl", "c.jsonl", "rows/a.jsonl"):
        write_texts(file)
    entry = {"type": "completion"} | more
    files = {"datasets": [entry | {"data_files": ["a.jsonl", "b.jsonl"]}]}
    made = Converted(AXOLOTL | files | {"test_datasets": [entry | {"data_files": "c.jsonl"}]})
    assert (texts_of(made.data), texts_of(made.data, "eval")) == (["a.jsonl 0", "b.jsonl 0"], ["c.jsonl 0"])
    assert made.lost == set()


def test_data_files_of_a_hub_dataset_are_read_from_the_hubs_cache(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("cache").absolute()))
    commit = "0123456789" * 4
    snapshot = f"cache/datasets--acme--rows/snapshots/{commit}"
    write_texts(f"{snapshot}/en/a.jsonl")
    write_texts(f"{snapshot}/de/a.jsonl")
    entry = {"path": "acme/rows", "revision": commit, "data_files": "en/*.jsonl", "type": "completion"}
    assert "hf download acme/rows" in refusal(AXOLOTL | {"datasets": [entry | {"data_files": "fr/a.jsonl"}]})
    assert texts_of(Converted(AXOLOTL | {"datasets": [entry]}).data) == [f"{snapshot}/en/a.jsonl 0"]


@pytest.mark.parametrize(
    "config",
    [
        AXOLOTL | {"rl": "dpo", "datasets": "unreadable", "test_datasets": [{"path": "s3://a"}], "val_set_size": 500},
        FACTORY | {"stage": "dpo", "dataset": "unknown", "eval_dataset": "unknown"},
        TRL | {"dataset_name": "https://example.org/a", "eval_strategy": "steps"},
        MODEL | {"dataset_mixture": ["unreadable"]},
        MODEL | {"dataset_mixer": ["unreadable"], "dataset_splits": ["dev"]},
    ],
)
def test_data_replaces_a_configs_datasets_even_if_they_cannot_be_read(config):
    row = {"q": "Which?", "good": "this one", "bad": "that one"}
    tiny.write_jsonl("pairs.jsonl", [row] * 20)
    made = Converted(config, "--data", "pairs.jsonl", "--columns", "prompt=q,chosen=good,rejected=bad")
    assert (made.data.train, made.data.eval) == (str(Path("pairs.jsonl").absolute()), "auto")
    pair = made.example(**row)
    assert made.first.objective == "dpo" and "this one" in str(pair.chosen) and "Which?" in str(pair.rejected)


def test_given_rows_are_read_by_their_own_columns_under_the_configs_template():
    row = {"instruction": "Say it.", "output": "It."}
    made = Converted(TRL | {"dataset_text_field": "body"}, "--data", tiny.write_jsonl("rows.jsonl", [row]))
    assert "It." in str(made.example(**row))
    chats = tiny.write_jsonl("chats.jsonl", [CHAT])
    made = Converted(AXOLOTL | {"chat_template": "chatml"}, "--data", chats, folder="second")
    assert (made.model.chat_template, made.data.template) == ("chatml", None)
    assert Converted(TRL, "--data", "acme/mine", folder="third").data.train == HubSource(hub="acme/mine")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--data", "gone.jsonl"], "--data gone.jsonl: there is no such file"),
        (["--data", "pairs.jsonl"], "theirs.yaml trains sft, which cannot read --data"),
        (["--columns", "text=body"], "--columns describes the rows of --data"),
        (["--objective", "regression"], "sweeper init --model MODEL --data FILE --objective regression"),
    ],
)
def test_options_that_do_not_suit_the_config_are_refused(options, said):
    tiny.write_jsonl("pairs.jsonl", [PAIR])
    assert said in refusal(AXOLOTL, *options)
