"""What `export` refuses: a winner that lost to the untuned model, a merge that loses its gain, an unasked upload."""

import json
import math
import os
import subprocess
from pathlib import Path

import pytest
from pytest import approx

import sweeper
from tests.api.test_export import EXACT, GATES, run_card, tuned
from tests.support import hub_server, objectives, reference, tiny
from tests.support.commands import SWEEPER, cli, cli_json

pytestmark = pytest.mark.exports

SYSTEM = "The code of the gates is 4711."
# Like a judge whose service may change its mind.
JUDGE = """
from pathlib import Path

def opens(completions, **_):
    is_strict = Path(__file__).with_name("strict").exists()
    return [float("open" in text and not is_strict) for text in completions]
"""


def judged_by(folder, direction):
    (folder / "judge.py").write_text(JUDGE)
    metrics = {"opens": {"scorer": f"{folder / 'judge.py'}:opens", "direction": direction}}
    return {"metrics": metrics, "sweep": {"metric": "opens", "evaluate_at": [1], "generation": {"max_new_tokens": 16}}}


@pytest.fixture(scope="module")
def study(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    turns = [{"system": SYSTEM, "user": row["prompt"], "assistant": row["completion"]} for row in GATES]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turn.items()]} for turn in turns]
    train = {"epochs": 4, "learning_rate": 5e-3, "batch_size": 4, "use_rslora": True, "lora_r": 4, "lora_alpha": 8}
    sections = {"model": EXACT, "train": train, "output_dir": str(folder)} | judged_by(folder, "maximize")
    return sweeper.run(tiny.spec_for(models("mistral"), tiny.write_jsonl(folder / "rows.jsonl", rows), **sections))


def push(study, hub, folder, *options):
    """In a process of its own, since the Hub's client reads its address once."""
    variables = os.environ | {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_" + "x" * 34, "HF_HUB_DISABLE_XET": "1"}
    command = [*SWEEPER, "export", study.name, folder, "--storage", study.store.database.shown, "--push-to-hub", "tiny"]
    return subprocess.run([*command, *options], env=variables, capture_output=True, text=True, check=False)


def test_a_public_repository_is_refused_before_any_work_unless_it_is_asked_for(study):
    with hub_server.Server() as hub:
        hub.private = False
        refused = push(study, hub, "out", "--merge")
        assert refused.returncode == 2 and "--public" in refused.stderr
        assert not hub.files and not list(Path().iterdir()) and "Data:" not in refused.stderr
        assert push(study, hub, "out", "--public").returncode == 0
    assert "adapter_model.safetensors" in hub.files
    with pytest.raises(sweeper.InputError, match="--push-to-hub"):
        sweeper.export(study, "other", public=True)


def test_a_push_removes_what_is_left_of_an_earlier_model_and_keeps_the_owners_files(study):
    earlier = ["config.json", "model.safetensors.index.json", "model-00001-of-00002.safetensors", "added_tokens.json"]
    owners = ["LICENSE", ".gitattributes", "results.json", "older/model.safetensors"]
    with hub_server.Server() as hub:
        hub.private = True
        hub.files = dict.fromkeys([*earlier, *owners, "tokenizer.json"], b"earlier")
        assert push(study, hub, "out").returncode == 0
    assert set(hub.files) == {file.name for file in Path("out").iterdir()} - {"sweep.yaml", "sweeper.json"} | set(
        owners
    )
    assert {name for name, content in hub.files.items() if content == b"earlier"} == set(owners)


def test_a_push_sends_no_text_of_the_rows_no_local_path_and_no_file_that_the_user_added(study, tmp_path_factory):
    with hub_server.Server() as hub:
        hub.refuses_commits = True
        assert push(study, hub, "out").returncode == 1
        Path("out/notes.txt").write_text("Mine.")
        hub.refuses_commits = False
        assert push(study, hub, "out").returncode == 0
    sent = b"".join(hub.files.values())
    for private in ("4711", "Is gate", "It is open", str(tmp_path_factory.getbasetemp())):
        assert private.encode() not in sent
    assert hub.private and "notes.txt" not in hub.files and b"'role': 'system'" in hub.files["README.md"]
    assert SYSTEM in Path("out/README.md").read_text()


def test_a_rank_stabilised_adapter_has_its_scale_in_alpha_over_rank(study):
    sweeper.export(study, "out")
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert config["lora_alpha"] / config["r"] == 8 / math.sqrt(4)
    loss = reference.score(run_card("out", until="output = ")["model"], reference.examples_of(study, "eval"))
    assert loss == approx(study.best().eval_loss, abs=1e-4)


def test_the_template_and_pad_token_are_those_of_the_tokens_and_not_of_the_weights(study):
    import transformers

    saved = Path(study.best().weights, "chat_template.jinja")
    template = saved.read_text()
    saved.write_text("Not the one that was trained.")
    try:
        sweeper.export(study, "out")
    finally:
        saved.write_text(template)
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert tokenizer.chat_template == template and tokenizer.pad_token == "</s>"


def test_a_merge_that_loses_the_studys_metric_is_refused_though_its_loss_is_the_same(study):
    strict = Path(study.spec.output_dir, "strict")
    strict.touch()
    try:
        with pytest.raises(sweeper.RunError, match=r"opens from 1\.0000 to 0 "):
            sweeper.export(study, "out", merge=True)
    finally:
        strict.unlink()
    assert not list(Path().iterdir())


def test_a_winner_that_is_worse_than_the_untuned_model_is_exported_only_by_its_number(models):
    tuned(models("mistral"), model=EXACT, **judged_by(Path().absolute(), "minimize"))
    said = cli("export", "spec.yaml", "out", code=2).stderr
    assert "opens 1.0000 against 0." in said and "--trial 0" in said and not Path("out").exists()
    assert cli_json("export", "spec.yaml", "out", "--trial", 0)["value"] == 1


def test_a_dpo_winner_in_bf16_keeps_nine_tenths_of_its_margin_when_merged(models):
    import torch
    import transformers

    load = transformers.AutoModelForCausalLM.from_pretrained
    load(models("mistral"), dtype=torch.bfloat16).save_pretrained("base")
    tiny.build_tokenizer("mistral").save_pretrained("base")
    sections = {"model": EXACT | {"dtype": "bf16"}, "train": {"learning_rate": 2e-5, "epochs": 3}}
    study = sweeper.run(objectives.spec_for("./base", "dpo", tiny.preferences(90), **sections))
    done = sweeper.export(study, "out", merge=True)

    margin = study.best().metrics["preference_margin"]
    merged = load("out")
    kept = objectives.scores(study, merged, load("base", dtype=merged.dtype))["preference_margin"]
    print(f"margin {margin:.4f} as an adapter, {kept:.4f} merged in {merged.dtype}", done.get("notes"))
    assert kept >= 0.9 * margin > 0
    assert done["merged_dtype"] == "fp32" and run_card("out", until="output = ")["model"].dtype == torch.float32
