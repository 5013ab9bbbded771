from pathlib import Path

import pytest

from sweeper.errors import InputError
from sweeper.spec import load_spec
from tests.support.commands import ROOT, cli, cli_json

BASE = "model:\n  name: org/model\ndata:\n  train: rows.jsonl\n"
TYPED = (
    BASE + "# café\ntrain:\n  weight_decay: 1e-2\nsearch:\n  learning_rate: {low: 1e-4, high: 1E-3, log: yes}\nsweep:\n"
)


@pytest.fixture(autouse=True)
def rows(in_scratch_folder):
    Path("rows.jsonl").touch()


def load(text, *overrides):
    Path("mine.yaml").write_text(text)
    return load_spec("mine.yaml", overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_spec_is_read_as_people_save_it(encoding, newline):
    Path("mine.yaml").write_text(TYPED, encoding=encoding, newline=newline)
    spec = load_spec("mine.yaml")
    rate = spec.search["learning_rate"]
    assert (spec.study, spec.train.weight_decay, spec.sweep.trials) == ("mine", 0.01, 24)
    assert (rate.low, rate.high, rate.log) == (0.0001, 0.001, True)


@pytest.mark.parametrize(
    ("extra", "line", "words"),
    [
        ("search:\n  lora_rank: [8]", 6, "unknown setting search.lora_rank. Did you mean lora_r?"),
        ("sweep:\n  trails: 3", 6, "Did you mean trials?"),
        ("trials: 3", 5, "Did you mean sweep.trials?"),
        ("seed: 1\nseed: 2", 6, "seed is set twice, first on line 5"),
        ("search:\n  learning_rate: {low: 1e-3, high: 1e-4}", 6, "low (0.001) above high (0.0001). Swap them"),
        ("search:\n  learning_rate: {min: 1e-4, high: 1}", 6, "Did you mean low?"),
        ("search:\n  weight_decay: {low: 0, high: 1, log: true}", 6, "needs low above 0"),
        ("search:\n  lora_r: {low: 1.5, high: 8}", 6, "whole numbers"),
        ("search:\n  lora_r: [0, 8]", 6, "greater than or equal to 1, not 0"),
        ("search:\n  lora_r: [8, 8]", 6, "lists 8 twice"),
        ("search:\n  lora_r: 8", 6, "must be a list of choices"),
        ("search:\n  use_dora: {low: 0, high: 1}", 6, "list of choices"),
        ("search:\n  objective: [sft, dpo]", 6, "cannot be searched"),
        ("train:\n  lora_r: 8\nsearch:\n  lora_r: [8]", 8, "both searched and fixed (mine.yaml:6)"),
        ("train:\n  batch_size: true", 6, "must be a number"),
        ("train:\n  batch_size: 2.5", 6, "must be a whole number, not 2.5"),
        ("train:\n  learning_rate: .nan", 6, "finite"),
        ("train:\n  lora_alpha: 0r", 6, "multiple of the rank"),
        ("train:\n  method: full\n  lora_r: 8", 7, "no effect with method: full"),
        ("sweep:\n  pruner: medain", 6, "Did you mean median?"),
        ("sweep:\n  metric: rougel", 6, "Did you mean rouge"),
        ("sweep:\n  timeout: 12:00:00", 6, "a duration such as 90s"),
        ("sweep:\n  sampler: grid\nsearch:\n  weight_decay: {low: 0, high: 1}", 8, "Add a step"),
        ("sweep:\n  start_from: [{lora_r: 9}]\nsearch:\n  lora_r: [8]", 6, "outside search.lora_r"),
        ("resources:\n  devices: cpu:2\n  devices_per_trial: 3", 7, "needs 3 devices"),
        ("resources:\n  offload: all", 6, "needs strategy zero3 or fsdp"),
        ("resources:\n  max_memory: 40", 6, "such as 40GiB"),
        ("command: [python, x.py]", 1, "cannot stand beside command"),
        ("study: ../up", 5, "names a folder"),
        ("sweep:\n\ttrials: 3", 6, "not tabs"),
        ("a: &a [*a]", 5, "too deeply nested"),
    ],
)
def test_a_mistake_exits_2_with_the_file_the_line_and_the_fix(extra, line, words):
    Path("mine.yaml").write_text(BASE + extra + "\n")
    message = cli("check", "mine.yaml", code=2).stderr
    assert message.startswith(f"mine.yaml:{line}: ") and words in message


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("sweep.trails=3", "--set sweep.trails: unknown setting sweep.trails. Did you mean trials?"),
        ("sweep.trials", "name=value"),
        ("data.train=missing.csv", "missing.csv does not exist"),
        ("model.name=./nowhere", "not a model folder"),
    ],
)
def test_a_bad_override_is_named(override, words):
    Path("mine.yaml").write_text(BASE)
    assert words in cli("check", "mine.yaml", "--set", override, code=2).stderr


def test_progress_takes_no_limit():
    with pytest.raises(InputError, match="progress is not a metric"):
        load("command: [python]\nsweep:\n  limits: {progress: {min: 0.5}}")


def test_set_takes_yaml_values_and_null_removes_a_searched_name():
    spec = load(
        TYPED, "search.lora_r=[4, 8]", "search.learning_rate=null", "train.learning_rate=2e-4", "sweep.timeout=1h30m"
    )
    assert (spec.search, spec.train.learning_rate, spec.sweep.timeout) == ({"lora_r": [4, 8]}, 0.0002, 5400)


def test_inputs_are_relative_to_the_file_and_the_rest_to_the_working_directory(tmp_path):
    Path("specs").mkdir()
    Path("specs/rows.jsonl").touch()
    Path("specs/mine.yaml").write_text(BASE)
    spec = load_spec("specs/mine.yaml", ["data.eval=rows.jsonl"])
    assert (spec.data.train, spec.data.eval) == (f"{tmp_path}/specs/rows.jsonl", f"{tmp_path}/rows.jsonl")
    assert spec.output_dir == f"{tmp_path}/sweeps"


def test_names_and_arguments_stay_as_typed():
    spec = load("study: 007\ncommand: [python, 1.50, true, 1e-4, 2024-01-01]\nwandb:\n  tags: [010, no]")
    assert (spec.study, spec.command[1:], spec.wandb.tags) == (
        "007",
        ["1.50", "true", "1e-4", "2024-01-01"],
        ["010", "no"],
    )


def test_defaults_follow_the_method_and_the_metric():
    lora = load(BASE)
    full = load(BASE, "train.method=full", "sweep.metric=rougeL")
    assert (lora.model.quantization, lora.train.learning_rate, lora.sweep.direction) == ("nf4", 3e-4, "minimize")
    assert (full.model.quantization, full.train.learning_rate, full.sweep.direction) == ("none", 3e-5, "maximize")


def test_a_metric_with_no_obvious_direction_must_be_given_one():
    Path("mine.yaml").write_text("command: [python]\nsweep:\n  metric: score\n")
    assert "Set sweep.direction" in cli("check", "mine.yaml", code=2).stderr


def test_a_password_is_not_shown_by_check():
    Path("mine.yaml").write_text(BASE + "storage: postgresql://me:hunter22@db/x\n")
    assert "hunter22" not in str(cli_json("check", "mine.yaml"))


@pytest.mark.parametrize(
    ("file", "strategy", "offload"),
    [
        ("accelerate_ddp.yaml", "ddp", "none"),
        ("accelerate_fsdp.yaml", "fsdp", "none"),
        ("accelerate_zero3.yaml", "zero3", "none"),
        ("deepspeed_zero2.json", "zero2", "none"),
        ("deepspeed_zero3_offload.json", "zero3", "all"),
    ],
)
def test_a_launch_file_gives_the_strategy_and_offload(file, strategy, offload):
    resources = load(BASE, f"resources.launch_config={ROOT / 'launch' / file}").resources
    assert (resources.strategy, resources.offload) == (strategy, offload)


@pytest.mark.parametrize("path", sorted((ROOT / "search_spaces").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_spec_is_valid(path):
    assert "is valid" in cli("check", path).stdout


def test_init_writes_the_shipped_quickstart_and_overwrites_nothing():
    cli("init", "new")
    written = load_spec("new/sweep.yaml")
    shipped = load_spec(ROOT / "search_spaces/quickstart.yaml")
    assert written.model_dump(exclude={"data": {"train"}}) == shipped.model_dump(exclude={"data": {"train"}})
    assert Path(written.data.train).read_bytes() == Path(shipped.data.train).read_bytes()
    Path("new/sweep.yaml").write_text("mine")
    assert "already exists" in cli("init", "new", code=2).stderr
    assert Path("new/sweep.yaml").read_text() == "mine"
