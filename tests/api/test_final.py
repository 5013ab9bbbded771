"""`final` trains the winner's recipe on every row but the test set's, whatever kills it, and ranks nothing."""

import shutil
from pathlib import Path

import pytest
from pytest import approx

import sweeper
from tests.support import reference, tiny
from tests.support.commands import background, cli, cli_json, events, wait_for, workers, write_spec

pytestmark = pytest.mark.integration

ROWS = tiny.pairs(70)
# The fewer evaluations there have been, the better. Its first call is the try on references.
EARLY = """
from pathlib import Path
def lateness(completions):
    with open("calls", "a") as calls:
        calls.write("x" * (len(completions) > 4))
    return [len(Path("calls").read_text())] * len(completions)
"""


def weights_of(folder):
    from safetensors.torch import load_file

    return load_file(Path(folder, "adapter_model.safetensors"))


def outside_the_test_set(study):
    tokenizer = tiny.build_tokenizer("mistral")
    examples = [reference.tokenised(tokenizer, row) for row in ROWS]
    return [example for example in examples if example not in reference.examples_of(study, "test")]


def test_it_has_the_weights_of_a_bare_loop_over_all_rows_that_stops_where_the_winner_was_best(models):
    import peft

    Path("checks.py").write_text(EARLY)
    sections = {
        "data": {"eval": 0.2, "test": 0.2, "max_train_examples": 28},
        "train": {"epochs": 2},
        "search": {"lora_r": [4]},
        "metrics": {"lateness": {"scorer": "checks.py:lateness", "direction": "minimize"}},
        "sweep": {"metric": "lateness", "select": "best", "evaluate_at": [0.5]},
    }
    spec = write_spec(tiny.spec_for(models("mistral"), tiny.write_jsonl("rows.jsonl", ROWS), **sections))
    study = sweeper.run(spec)
    trials = cli_json("trials", spec)
    assert study.best().selected_at == 0.5
    assert "worse than the untuned model" in cli("final", spec, "model", code=2).stderr
    assert "own tokens" in cli("final", spec, "model", "--set", "data.train=more.jsonl", code=2).stderr

    Path("rows.jsonl").unlink()  # the study's tokens have every row
    done = cli_json("final", spec, "model", "--trial", 0)
    examples = outside_the_test_set(study)
    expected = reference.train(study, {"lora_r": 4}, examples=examples, share=0.5)
    exported = weights_of("model")
    for name, weight in peft.get_peft_model_state_dict(expected).items():
        assert (exported[name] - weight).abs().max() < 1e-4
    assert done["examples"] == len(examples) == 56 and done["test"]["examples"] == 14

    test = reference.examples_of(study, "test")
    loss = reference.score(expected, test)
    assert done["test"]["metrics"]["eval_loss"] == approx(loss, abs=1e-4)
    winner_loss = reference.score(reference.reload(study, study.best()), test)
    assert done["test"]["winner"]["eval_loss"] == approx(winner_loss, abs=1e-4)
    card = Path("model/README.md").read_text()
    assert f"| eval_loss | {loss:.4f} | {winner_loss:.4f} |" in card and "On the eval set" not in card
    assert cli_json("trials", spec) == trials and len(cli_json("studies")) == 1

    with pytest.raises(sweeper.InputError, match="56 have a prompt that a target was trained on"):
        sweeper.evaluate(
            "model", data=[row for row in ROWS if reference.tokenised(tiny.build_tokenizer("mistral"), row) in examples]
        )
    study.delete()
    assert not Path("sweeps/tiny").exists()


def test_killed_and_run_again_it_gives_the_weights_of_a_run_that_was_left_alone(models):
    sections = {
        "train": {"epochs": 12, "learning_rate": 5e-4, "lora_dropout": 0.1},
        "sweep": {"evaluate_at": [1], "checkpoint_every": 0.1},
        "data": {"max_train_examples": 7},
    }
    spec = write_spec(tiny.spec_for(models("mistral"), tiny.write_jsonl("rows.jsonl", ROWS), **sections))
    sweeper.run(spec)
    assert cli_json("final", spec, "whole")["test"] is None
    (folder,) = Path("sweeps/tiny").glob("final-*")
    child = f"tiny/{folder.name}"
    assert "Training the recipe" not in cli("final", spec, "again").stdout
    cli("delete", child, "--yes")
    shutil.rmtree("again")

    with background("final", spec, "again"):
        wait_for(lambda: any(event["type"] == "checkpoint" for event in events(folder / "trials/0")))
    wait_for(lambda: not workers())
    assert not Path("again").exists()
    assert "goes on from" in cli("final", spec, "again").stdout
    assert sweeper.open_study(child).trial(0).attempts == 2
    whole = weights_of("whole")
    assert all(weight.equal(whole[name]) for name, weight in weights_of("again").items())
    assert "already exists" in cli("final", spec, "again", code=2).stderr
