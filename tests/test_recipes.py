"""Each shipped spec, on a tiny model of its architecture, with only model, data, sizes and devices overridden."""

import json
import random
import runpy
from pathlib import Path

import pytest
from pytest import approx

import sweeper
from tests.support import objectives, reference, tiny
from tests.support.commands import ROOT, cli, events
from tests.support.wandb_server import offline_runs
from tests.training.test_strategies import allow_cpu_fsdp


def run_recipe(name, model, rows, *overrides, trials=1, ranks=2):
    data = [f"data.train={tiny.write_jsonl('rows.jsonl', rows)}"] if rows else []
    sizes = [f"sweep.trials={trials}", "search.batch_size=[4, 6]", f"resources.devices=cpu:{ranks}"]
    sizes.append("sweep.generation.max_new_tokens=3")  # a tiny model's answers never end
    study = sweeper.run(
        ROOT / f"search_spaces/{name}.yaml", overrides=[f"model.name={model}", *data, *sizes, *overrides]
    )
    assert {trial.state for trial in study.trials()} <= {"complete", "pruned"} and study.best().world_size == ranks
    return study


def assert_reloads(study):
    tolerance = 1e-4 if study.spec.model.dtype == "fp32" else 0.02
    if study.spec.model.quantization == "int8":  # it rounds activations, which magnifies the last bit
        tolerance *= 10
    assert reference.reloaded_score(study, study.best()) == approx(study.best().eval_loss, abs=tolerance)


def adapted_layers(study):
    from safetensors.torch import load_file

    return {name.split(".")[-3] for name in load_file(f"{study.best().weights}/adapter_model.safetensors")}


def dialogues(count=40):
    rng = random.Random(0)
    return [[tiny.sentence(rng) for _ in range(rng.choice((2, 4)))] for _ in range(count)]


@pytest.mark.recipes
def test_mistral7b(models):
    rows = [
        {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]}
        for turns in dialogues()
    ]
    study = run_recipe("mistral7b", models("mistral"), rows, trials=2)
    assert_reloads(study)
    assert study.verdict()["gain"] > 0 and study.spec.model.quantization == "nf4"
    for run, trial in zip(offline_runs("sweeps/mistral7b"), study.trials(), strict=True):
        assert list(trial.params) == ["learning_rate", "weight_decay", "lora_r", "batch_size"]
        assert trial.params.items() <= run["config"].items()
        steps = [row for row in run["history"] if "train_loss" in row]
        assert {"grad_norm", "tokens_per_second", "peak_memory_bytes"} <= set(steps[0])
        assert max(row["train_learning_rate"] for row in steps) == approx(trial.params["learning_rate"])
        scored = [
            (row["examples_seen"], row["eval_loss"], row["perplexity"]) for row in run["history"] if "eval_loss" in row
        ]
        assert scored == [
            (round(point["progress"] * 38), point["eval_loss"], point["perplexity"]) for point in trial.history
        ]

    Path("rows.jsonl").rename("moved.jsonl")
    assert "started" not in cli("resume", "mistral7b").stdout
    tiny.write_jsonl("rows.jsonl", rows[1:])
    with pytest.raises(sweeper.InputError, match="the data's content"):
        run_recipe("mistral7b", models("mistral"), rows[1:], trials=2)
    with pytest.raises(sweeper.InputError, match=r"train.epochs: 1.0 -> 2.0"):
        run_recipe("mistral7b", models("mistral"), rows, "train.epochs=2", trials=2)


@pytest.mark.recipes
def test_llama2_70b(models):
    study = run_recipe("llama2_70b", models("llama"), [{"text": " ".join(turns)} for turns in dialogues()], trials=2)
    assert_reloads(study)
    assert adapted_layers(study) == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    from safetensors.torch import load_file

    saved = load_file(f"{study.best().weights}/adapter_model.safetensors")
    assert {str(tensor.dtype) for tensor in saved.values()} == {"torch.float32"}


def rouge_of_reloaded(study):
    import torch
    import transformers
    from rouge_score.rouge_scorer import RougeScorer

    model, scores = reference.reload(study, study.best()).eval(), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(study.best().weights)
    for example in reference.examples_of(study, "eval"):
        ids = model.generate(
            input_ids=torch.tensor([example["input_ids"]]), max_new_tokens=study.spec.sweep.generation.max_new_tokens
        )
        texts = tokenizer.batch_decode([example["labels"], ids[0]], skip_special_tokens=True)
        scores.append(RougeScorer(["rougeL"]).score(*texts)["rougeL"].fmeasure)
    return sum(scores) / len(scores)


@pytest.mark.recipes
@pytest.mark.parametrize("model", ["t5", "google/flan-t5-small"])
def test_flan_t5(models, model):
    small = ["sweep.generation.max_new_tokens=12", "model.dtype=fp32"]
    study = run_recipe("flan_t5", model if "/" in model else models(model), None, *small, ranks=1)
    assert_reloads(study)
    assert adapted_layers(study) == {"q", "v"}
    assert study.best().value == approx(rouge_of_reloaded(study))
    assert study.best().value > 0.1 or model == "t5"
    assert (
        "overflows in fp16"
        in cli(
            "run",
            ROOT / "search_spaces/flan_t5.yaml",
            "--set",
            f"model.name={models('t5')}",
            "--set",
            "study=b",
            "--set",
            "model.dtype=fp16",
            code=2,
        ).stderr
    )


@pytest.mark.recipes
def test_an_encoder_decoder_on_two_ranks_gives_the_single_process_score(models):
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(42))
    resources = tiny.on_ranks(2, micro_batch_size=2, packing=True)
    study = sweeper.run(tiny.spec_for(models("t5"), rows, model={"quantization": "none"}, resources=resources))
    assert study.best().eval_loss == approx(reference.trained_score(study, {}), abs=1e-4)
    assert not study.best().packing


@pytest.mark.recipes
@pytest.mark.parametrize(
    ("kind", "quantization", "layer"),
    [
        ("bloom", "nf4", "query_key_value"),
        ("bloom", "fp4", "query_key_value"),
        ("bloom", "int8", "query_key_value"),
        ("bloom", "none", None),
        ("gpt2", "nf4", "c_attn"),
    ],
)
def test_bloomz_alpaca(models, kind, quantization, layer):
    rows = [
        {"instruction": f"翻译 {turns[0]}", "input": turns[-1] if n % 2 else "", "output": f"{turns[1]} 好"}
        for n, turns in enumerate(dialogues())
    ]
    method = [] if layer else ["train.method=full", "search.lora_r=null"]
    settings = [
        f"model.quantization={quantization}",
        "model.dtype=fp32",
        "resources.profiler=true",
        "resources.packing=true",
    ]
    study = run_recipe("bloomz_alpaca", models(kind), rows, *settings, *method, ranks=1)
    trial = study.best()
    assert_reloads(study)
    assert layer is None or layer in adapted_layers(study)
    assert trial.packing == (kind == "gpt2")  # BLOOM ignores positions, so its packed examples would mix
    if quantization != "int8":
        assert trial.history[-1]["eval_loss"] == approx(reference.trained_score(study, trial.params), abs=1e-4)
    assert trial.raw_tokens_per_second >= trial.tokens_per_second > 0 and trial.peak_memory_bytes
    trace = json.loads(Path("sweeps/bloomz_alpaca/trials/0/trace-0.json").read_text())
    assert any(event.get("name") == "aten::mm" for event in trace["traceEvents"])


@pytest.mark.recipes
def test_llama3_8b_full(models, monkeypatch):
    with pytest.raises(sweeper.InputError, match="fsdp needs GPUs"):
        run_recipe("llama3_8b_full", models("llama"), None)
    allow_cpu_fsdp(monkeypatch)
    study = run_recipe("llama3_8b_full", models("llama"), None)
    assert_reloads(study)
    assert events("sweeps/llama3_8b_full/trials/0")[0]["wrapper"] == "FSDPLlamaForCausalLM"
    assert study.best().activation_checkpointing
    assert (
        json.loads(Path(study.best().weights, "tokenizer_config.json").read_text())["pad_token"]
        == "<|finetune_right_pad_id|>"
    )


@pytest.mark.recipes
def test_mistral7b_zero3(models):
    study = run_recipe("mistral7b_zero3", models("mistral"), [{"data": turns} for turns in dialogues()])
    assert_reloads(study)
    assert study.best().packing and len(reference.examples_of(study, "eval")) == 4


@pytest.mark.recipes
@pytest.mark.parametrize("kind", ["mistral", "gpt2"], ids=["untied", "tied"])
def test_added_tokens_are_trained_and_saved_and_leave_no_trace_in_a_reused_worker(models, kind):
    import torch

    rows = tiny.write_jsonl(
        "rows.jsonl", [row | {"completion": row["completion"] + "<done>"} for row in tiny.pairs(42)]
    )
    spec = tiny.spec_for(models(kind), rows, model={"added_tokens": ["<done>"]}, search={"max_grad_norm": [1e8, 1e9]})
    spec["train"] |= {"epochs": 8, "learning_rate": 1e-2}
    study = sweeper.run(spec)
    first, second = study.trials()
    assert first.eval_loss == second.eval_loss
    assert_reloads(study)
    example = reference.examples_of(study, "eval")[0]
    logits = reference.reload(study, first)(input_ids=torch.tensor([example["input_ids"]])).logits[0, -3]
    assert logits.softmax(-1)[example["input_ids"][-2]] > 2 / len(logits)


@pytest.mark.recipes
def test_a_causal_models_generated_text_is_scored_as_it_is_one_example_at_a_time(models):
    import torch
    import transformers
    from rouge_score.rouge_scorer import RougeScorer

    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(42))
    sweep = {"metric": "rouge1", "evaluate_at": [1], "generation": {"max_new_tokens": 6}}
    study = sweeper.run(
        tiny.spec_for(models("mistral"), rows, sweep=sweep, train={"epochs": 4}, resources=tiny.on_ranks(2))
    )
    model, scores = reference.reload(study, study.best()).eval(), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(study.best().weights)
    for example in reference.examples_of(study, "eval"):
        start = example["labels"].count(-100)
        ids = model.generate(input_ids=torch.tensor([example["input_ids"][:start]]), max_new_tokens=6)[0, start:]
        texts = tokenizer.batch_decode([example["input_ids"][start:], ids], skip_special_tokens=True)
        scores.append(RougeScorer(["rouge1"]).score(*texts)["rouge1"].fmeasure)
    assert 0 < study.best().value == approx(sum(scores) / len(scores))


def chat_answers(study, shown, trial=None):
    """The rendered prompt already holds its special tokens."""
    import transformers

    trial = trial or study.best()
    tokenizer = transformers.AutoTokenizer.from_pretrained(trial.weights)
    prompts = [tokenizer(row["prompt"], add_special_tokens=False)["input_ids"] for row in shown]
    most = study.spec.sweep.generation.max_new_tokens
    return reference.answers(reference.reload(study, trial), tokenizer, prompts, most)


@pytest.mark.recipes
def test_gsm8k(models):
    rows = [{"question": f"{n} owls?", "answer": f"owl\n#### {'7.0' if n % 3 else '8'}"} for n in range(60)]
    small = ["sweep.generation.max_new_tokens=12", "model.dtype=fp32", "data.eval=0.3", "train.epochs=6"]
    study = run_recipe("gsm8k", models("mistral"), rows, *small, "search.learning_rate=[0.01]", ranks=1)
    shown = study.samples()
    pairs = zip(chat_answers(study, shown), (row["reference"] for row in shown), strict=True)
    right = ["####" in said and said.split("####")[-1].strip() == meant.split()[-1] for said, meant in pairs]
    assert 0 < study.best().value == approx(sum(right) / len(right)) and study.status()["baseline"]["solved"] == 0


@pytest.mark.recipes
def test_gsm8k_grpo(talker):
    rows = [{"question": f"{n} owls?", "answer": f"owl\n#### {n}"} for n in range(24)]
    small = ["sweep.generation.max_new_tokens=6", "data.eval=0.3", "search.group_size=[3]"]
    small += ["model.chat_template=chatml", "train.rewards.chrf=0.01"]  # this model gets no sum right
    study = run_recipe("gsm8k_grpo", talker, rows, *small, ranks=1)
    assert set(study.best().params) == {"learning_rate", "temperature", "group_size", "batch_size"}
    assert set(study.best().metrics) == {"solved", "boxed", "chrf", "reward"} and study.spec.sweep.metric == "solved"
    boxed = runpy.run_path(ROOT / "search_spaces/gsm8k_rewards.py")["boxed"]
    said = [r"So \boxed{4}.", "So 4.", r"\boxed{3} or \boxed{4}"]
    assert boxed([[{"role": "assistant", "content": text}] for text in said]) == [1, 0, 0]


@pytest.mark.recipes
def test_text_to_sql(models):
    small = ["sweep.generation.max_new_tokens=12", "model.dtype=fp32"]
    study = run_recipe("text_to_sql", models("mistral"), None, *small, ranks=1)
    shown, scores = study.samples(), study.best().metrics
    assert [row["outputs"]["0"] for row in shown] == chat_answers(study, shown)
    assert set(scores) == {"same_rows", "valid_sql", "general_loss", "bits_per_byte"}
    lines, tokenizer = (ROOT / "search_spaces/samples/general.txt").read_text(), tiny.build_tokenizer("mistral")
    texts = [[*tokenizer(line)["input_ids"], 1] for line in lines.splitlines()]
    general = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in texts]
    assert scores["general_loss"] == approx(reference.score(reference.reload(study, study.best()), general), abs=1e-4)


def test_the_sql_scorers_run_a_query_and_let_it_do_nothing_else():
    checks = runpy.run_path(ROOT / "search_spaces/sql_checks.py")
    rows = [json.loads(line) for line in (ROOT / "search_spaces/samples/sql.jsonl").read_text().splitlines()]
    queries, *setup = ([row[name] for row in rows] for name in ("query", "schema", "contents"))
    assert all(checks["same_rows"](queries, queries, *setup))
    said = ["SELECT COUNT(title) FROM books", "SELECT 4", "SELECT x FROM books", "", "ATTACH 'made.db' AS other"]
    said += ["WITH RECURSIVE n AS (SELECT 1 UNION ALL SELECT * FROM n) SELECT COUNT(*) FROM n"]
    schema, contents, meant = ([rows[0][name]] * 6 for name in ("schema", "contents", "query"))
    assert checks["valid_sql"](said, schema) == [True, True] + [False] * 4 and not Path("made.db").exists()
    assert checks["same_rows"](said, meant, schema, contents) == [True] + [False] * 5


@pytest.mark.objectives
@pytest.mark.parametrize("name", ["dpo", "orpo", "reward", "classification"])
def test_each_objectives_recipe_in_its_own_dtype_and_with_activation_checkpointing(models, name):
    rows = objectives.rows_for(name, 80)
    for row in rows if name != "classification" else ():  # as UltraFeedback has them
        asked = {"role": "user", "content": row["prompt"]}
        row |= {side: [asked, {"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
    more = ["resources.activation_checkpointing=true", "data.eval=0.2"]
    study = run_recipe(name, models("distilbert" if name == "classification" else "mistral"), rows, *more, ranks=1)
    expected = objectives.scores(study, reference.reload(study, study.best()))["eval_loss"]
    assert study.best().eval_loss == approx(expected, abs=1e-4 if study.spec.model.dtype == "fp32" else 0.03)
    assert study.best().eval_loss != study.status()["baseline"]["eval_loss"] and study.best().activation_checkpointing
