"""A search space in W&B's style gets one message, whose own text is the mended spec."""

import textwrap
from pathlib import Path

import pytest

from sweeper.errors import InputError
from sweeper.spec import load_spec
from sweeper.spec.space import Range

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

SCRIPT = "command: [python, train.py]\n"
BUILT_IN = "model: {name: acme/base}\ndata: {train: {hub: acme/rows}}\n"


def pasted(start, theirs):
    """Returns the message's first line, and the spec in which the rest of it replaces `theirs`."""
    Path("mine.yaml").write_text(start + textwrap.dedent(theirs).lstrip("\n"))
    with pytest.raises(InputError) as refused:
        load_spec("mine.yaml")
    heading, _, ours = str(refused.value).partition("\n")
    Path("mine.yaml").write_text(start + ours)
    return heading, load_spec("mine.yaml")


def test_the_whole_space_is_shown_in_our_style():
    heading, spec = pasted(
        SCRIPT,
        """
        search:
          depth: [2, 3]
          rate: {distribution: log_uniform_values, min: 1e-5, max: 1e-3}
          rank: {values: [8, 16]}
          label: {value: "1: 2"}
          decay: {min: 0.01, max: 1, log: true}
          noise: {distribution: normal}
        """,
    )
    assert heading.startswith("mine.yaml:4: ") and "W&B's style" in heading
    assert spec.search == {
        "depth": [2, 3],
        "rate": Range(low=1e-5, high=1e-3, log=True, integer=False),
        "rank": [8, 16],
        "label": ["1: 2"],
        "decay": Range(low=0.01, high=1, log=True, integer=False),
        "noise": Range(low=-2, high=2, integer=False),
    }


def test_top_level_parameters_bring_their_method_and_take_the_trainers_names():
    heading, spec = pasted(
        BUILT_IN,
        """
        method: random
        metric: {name: eval_loss, goal: minimize}
        sweep: {trials: 5}
        parameters:
          lr: {values: [1e-4, 2e-4]}
          lora_r: {distribution: uniform, min: 4, max: 32}
          epochs: 2
        """,
    )
    assert "In place of parameters, method, metric and sweep" in heading
    assert spec.search == {"learning_rate": [1e-4, 2e-4], "lora_r": Range(low=4, high=32, integer=True), "epochs": [2]}
    assert (spec.sweep.sampler, spec.sweep.trials) == ("random", 5)


def test_values_within_a_one_of_are_not_taken_for_one_fixed_mapping():
    _, spec = pasted(SCRIPT, "search: {kind: {one_of: {small: {rank: {values: [8, 16]}, shape: {a: 1}}}}}")
    assert spec.search["kind"].one_of == {"small": {"rank": [8, 16], "shape": [{"a": 1}]}}
