"""A GRPO study as its user meets it: the probe, the winner, and every command on it."""

import json
import runpy
from pathlib import Path

import pytest
from pytest import approx

import sweeper
from sweeper.spec import load_spec
from tests.support import grpo, tiny
from tests.support.commands import cli, cli_json, write_spec
from tests.support.wandb_server import offline_runs

SLOW = pytest.mark.objectives
REWARDS = """
def vowels(completions, **kwargs):
    return [sum(map(text.count, "aeiou")) / 6 for text in completions]

def ends(completion_ids, number, **kwargs):
    return [float(ids[-1] == 1) if row % 5 else None for ids, row in zip(completion_ids, number)]

def constant(completions, **kwargs):
    return [1.0] * len(completions)
"""


def spec_for(model, /, *rewards, rows=None, **sections):
    metrics = {name: {"reward": f"rewards.py:{name}"} for name in rewards}
    sweep = sections.pop("sweep", {})
    sweep["generation"] = {"probe_prompts": 8} | sweep.get("generation", {})
    return write_spec(grpo.spec_for(model, rows, REWARDS, metrics=metrics, sweep=sweep, **sections))


def test_a_constant_reward_is_stopped_before_any_trial_with_its_cause(talker):
    said = cli("run", spec_for(talker, "constant"), code=2).stderr
    assert "in each of 8 groups" in said and "constant is constant: 1.0000 for every answer" in said
    assert said.count("rows.jsonl:") == 4 and "fix the reward" in said
    assert not Path("sweeps/tiny/trials").exists()


@SLOW
@pytest.mark.parametrize(
    ("ending", "train", "message"),
    [
        (
            -5,
            {},
            "24 of the untuned model's 24 answers were cut off at 6 tokens.*Raise sweep.generation.max_new_tokens",
        ),
        (9, {"temperature": 1e-4}, "Raise train.temperature"),
    ],
)
def test_answers_that_never_end_or_never_differ_are_stopped_with_the_fix(ending, train, message):
    model = grpo.build_model(Path("model").absolute(), ending)
    with pytest.raises(sweeper.InputError, match=f"(?s)Nothing can be learned.*{message}"):
        sweeper.run(spec_for(model, "vowels", train=train))


def reward_under_plain_generate(folder, rows):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    functions = runpy.run_path("rewards.py")
    rewards = []
    for row in rows:
        inputs = tokenizer(row["prompt"], return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=grpo.MOST_TOKENS)[0, inputs["input_ids"].shape[1] :].tolist()
        (vowels,) = functions["vowels"]([tokenizer.decode(ids, skip_special_tokens=True)])
        (ends,) = functions["ends"]([ids], [row["number"]])
        rewards.append(vowels + 0.1 * (ends or 0))
    return sum(rewards) / len(rewards)


@SLOW
def test_a_study_without_references_learns_and_every_command_works_on_it(talker):
    rows = grpo.prompts(80)
    train = {"max_steps": 24, "group_size": 8, "learning_rate": 0.01}
    sections = {"train": train, "data": {"eval": 0.25, "test": 0.15}, "wandb": {"mode": "offline"}}
    spec = spec_for(talker, "vowels", "ends", rows=rows, sweep={"select": "best"}, **sections)
    assert "groups have answers with different rewards" in cli("run", spec).stdout
    assert "Sampling" not in cli("run", spec).stdout

    best = cli_json("best", spec)
    assert best["gain_interval"][0] > 0 and best["test"]["gain_interval"][0] > 0 and best["eval_loss"] is None
    assert "Read what the winner says" in cli("best", spec).stdout
    assert cli_json("best", spec, "--by", "ends")["gain_interval"]  # from the answers that it did not pass over
    assert "reference |" not in cli("samples", spec).stdout
    shown = cli_json("samples", spec, "--all")
    assert len(shown) == 20 and sum(row["scores"]["0"]["reward"] for row in shown) / 20 == approx(best["value"])

    held_out = [row for row in rows if row["prompt"] in {sample["prompt"] for sample in shown}]
    assert "before merging" in cli("export", spec, "model", "--merge").stdout
    assert reward_under_plain_generate("model", held_out) == approx(best["value"])
    scored = cli_json("eval", "model", "--data", tiny.write_jsonl("new.jsonl", held_out), "--output", "answers.jsonl")
    assert scored["results"][0]["metrics"] == approx(best["metrics"]) and scored["untuned"] == approx(best["baseline"])
    assert len(Path("answers.jsonl").read_text().splitlines()) == 20

    curves = [f"train/{name}" for name in ("reward", "no_signal", "answer_length", "cut_off", "entropy", "kl")]
    curves += ["train/rewards/vowels", "train/rewards/ends"]
    (run,) = [run for run in offline_runs("sweeps/tiny") if run["history"] and "train_loss" in run["history"][0]]
    assert set(curves) <= set(run["history"][0]) and run["config"]["group_size"] == 8
    cli("report", spec, "--output", "report.html")
    charts = Path("report.html").read_text().partition('id="sampling"')[2].partition("<h2>")[0]
    assert charts.count('class="chart"') == len(curves) and "share of groups with no signal" in charts

    final = cli_json("final", spec, "final")
    assert final["examples"] == 68 and final["test"]["metrics"]["reward"] > final["test"]["baseline"]["reward"]

    Path("rewards.py").write_text(REWARDS.replace("/ 6", "/ 3"))
    assert "were trained for vowels as it was" in cli("score", spec).stdout
    assert cli_json("best", spec)["value"] == approx(best["value"] + best["metrics"]["vowels"])


@SLOW
def test_the_eval_loss_is_the_references_where_some_rows_have_one_and_never_ends_a_trial(talker):
    from tests.support import reference

    rows = [row | {"answer": " owl owl" if row["number"] % 2 else None} for row in grpo.prompts(40)]
    train = {"max_steps": 12, "learning_rate": 0.05}
    study = sweeper.run(spec_for(talker, "vowels", rows=rows, train=train, sweep={"generation": {"probe_prompts": 0}}))
    with_reference = [example for example in reference.examples_of(study, "eval") if max(example["labels"]) > 0]
    assert 0 < len(with_reference) < 12 and study.best().state == "complete"
    assert study.best().eval_loss == approx(
        reference.score(reference.reload(study, study.best()), with_reference), abs=1e-4
    )
    assert sum("eval_loss" in row["scores"]["0"] for row in study.samples()) == len(with_reference)


def test_init_writes_the_tutorial_and_its_sums_are_right():
    assert "sums.jsonl and rewards.py" in cli("init", "--objective", "grpo").stdout
    assert "maximize reward" in cli("check", "sweep.yaml").stdout
    for row in map(json.loads, Path("sums.jsonl").read_text().splitlines()):
        first, second = (int(word.strip(".")) for word in row["question"].split() if word[0].isdigit())
        assert int(row["answer"]) == (first + second if "buys" in row["question"] else first - second)


@SLOW
@pytest.mark.parametrize(("column", "reward"), [({"answer": "So:\n#### 4"}, "solved"), ({}, "brief")])
def test_init_fits_a_spec_whose_reward_suits_the_references(talker, column, reward):
    rows = tiny.write_jsonl("rows.jsonl", [row | column for row in grpo.prompts(200)])
    cli("init", "fitted", "--objective", "grpo", "--model", talker, "--data", rows)
    spec = load_spec("fitted/sweep.yaml")
    assert spec.train.rewards == {reward: 1} and {"learning_rate", "temperature", "group_size"} <= set(spec.search)
    cli("check", "fitted/sweep.yaml")
