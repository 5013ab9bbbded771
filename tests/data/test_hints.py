"""Every hint about rows is followed as it is printed, and must give the reading that it promises."""

import re
import shlex
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from sweeper import InputError
from sweeper.api.init import hints
from sweeper.data.loss_sets import LossSet
from sweeper.session.inputs import located
from sweeper.spec import load_spec
from tests.support import objectives, tiny
from tests.support.commands import cli
from tests.support.rows import bot, read, user

HINT = re.compile(r"(?:[Ww]rite|which is which) (under .*)")
SETTING = re.compile(r"under (train|data)(?::|, such as) (.*?)(?:, and (?=under)| \(or .*\)|$)")
PAIR = ["Wet?", "Yes.", "No."]
SWAPPED = ["Wet?", "No.", "Yes."]
YES = ["Wet?", "Yes."]
TWO = {"prompt": "Wet?", "response_a": "Yes.", "response_b": "No."}
CHATS = {"chosen": [user("Wet?"), bot("Yes.")], "rejected": [user("Wet?"), bot("No.")]}
TRANSCRIPT = "\n\nHuman: Wet?\n\nAssistant:"

# Each case has a row, its objective, its `data.columns`, and what each hint should give. None is a dropped row.
CASES = [
    ({"prompt": "Wet?", "chosen": "Yes.", "rejected": "No."}, "sft", {}, [PAIR, YES]),
    ({"instruction": "Wet?", "chosen": "Yes.", "rejected": "No."}, "sft", {}, [PAIR, YES]),
    ({"prompt": "Wet?", "chosen": [bot("Yes.")], "rejected": [bot("No.")]}, "sft", {}, [PAIR, YES]),
    ({"prompt": "Wet?", **CHATS}, "sft", {}, [PAIR, YES]),
    ({"chosen_messages": CHATS["chosen"], "rejected_messages": CHATS["rejected"]}, "sft", {}, [PAIR, YES]),
    ({"conversations": [user("Wet?")], "chosen": bot("Yes."), "rejected": bot("No.")}, "sft", {}, [PAIR, YES]),
    (
        {"input": {"messages": [user("Wet?")]}, "preferred_output": "Yes.", "non_preferred_output": "No."},
        "sft",
        {},
        [PAIR],
    ),
    ({"chosen": f"{TRANSCRIPT} Yes.", "rejected": f"{TRANSCRIPT} No."}, "sft", {}, [PAIR, YES]),
    ({"prompt": "Wet?", "chosen": "Yes.", "rejected": "No."}, "sft", {"completion": "chosen"}, [PAIR]),
    ({"prompt": "Wet?", **CHATS}, "sft", {"completion": "chosen"}, [YES]),
    (TWO | {"winner": "a"}, "sft", {}, [PAIR]),
    ({"prompt": "Wet?", "completion": "Yes."}, "dpo", {}, [YES]),
    (TWO | {"label": 1}, "dpo", {}, [SWAPPED, PAIR, PAIR, SWAPPED]),
    (TWO | {"label": 0}, "dpo", {}, [PAIR, SWAPPED, None, None]),
    (
        {"prompt": "Wet?", "output_1": "Yes.", "output_2": "No.", "preference": 0},
        "dpo",
        {},
        [PAIR, SWAPPED, None, None],
    ),
    (TWO | {"Judge says": "b"}, "dpo", {}, [SWAPPED, PAIR]),
    ({"task": "Wet?", "response_a": "Yes.", "response_b": "No.", "winner": "a"}, "dpo", {}, [PAIR]),
    (
        {"prompt": "Wet?", "response_0": "Yes.", "response_1": "No.", "better_response_id": 0, "safer_response_id": 1},
        *("dpo", {}, [SWAPPED]),
    ),
    ({"prompt": "Wet?", "responses": ["Yes.", "No."], "ranking": [2, 1]}, "dpo", {}, [PAIR, SWAPPED, PAIR]),
    ({"prompt": "Wet?", "responses": ["Yes.", "No."], "choice": 1}, "dpo", {}, [SWAPPED, PAIR, SWAPPED]),
    ({"prompt": "Wet?", "responses": ["Yes.", "Damp.", "No."], "best": 0}, "dpo", {}, [PAIR]),
    (
        {
            "prompt": "Wet?",
            "answers": [{"text": "Yes.", "score": 9, "rank": 2}, {"text": "No.", "score": 1, "rank": 1}],
        },
        *("dpo", {}, [PAIR, SWAPPED, PAIR, SWAPPED, PAIR]),
    ),
    ({"prompt": "Wet?", "answers": [{"text": "Yes."}, {"text": "No."}]}, "dpo", {}, [PAIR]),
    ({"instruction": "Wet?", "output": ["Yes.", "No."]}, "dpo", {}, [PAIR]),
    ({"prompt": "Wet?", "responses": ["No.", "Yes."], "scores": [1, 2]}, "sft", {}, [PAIR, SWAPPED]),
    ({"question": "Wet?", "Answer": ["Yes.", "No."]}, "sft", {}, [PAIR, ["Wet?", '["Yes.", "No."]']]),
    ({"question": "Wet?", "answer": "['Yes.', 'No.']"}, "sft", {}, [PAIR, ["Wet?", "['Yes.', 'No.']"]]),
    (
        {"q": "Wet?", "r": ["Yes.", "No."]},
        "sft",
        {"prompt": "q", "completion": "r"},
        [PAIR, ["Wet?", '["Yes.", "No."]']],
    ),
    ({"prompt": "Wet?", "completion": "['Yes.', 'No.']"}, "sft", {}, [PAIR, PAIR]),
    ({"prompt": "Wet?", "completion": {"wet": True}}, "sft", {}, [["Wet?", '{"wet": true}']]),
    ({"text": f"{TRANSCRIPT} Yes."}, "sft", {}, [YES]),
    ({"prompt": TRANSCRIPT, "completion": " Yes."}, "sft", {}, [[TRANSCRIPT, " Yes."]]),
    ({"Customer message": "Wet?", "Reply": "Yes."}, "sft", {}, [YES]),
    ({"prompt": None, "completion": "Yes."}, "sft", {}, [["Yes."]]),
    ({"text": "Wet?", "main topic": "Yes."}, "sft", {}, [YES, YES]),
    ({"prompt": "Wet?", "completion": "Yes.", "passage": "Rain."}, "sft", {}, [["Rain.\n\nWet?", "Yes."]]),
    ({"prompt": [user("Wet?")], "completion": "Yes.", "passage": "Rain."}, "sft", {}, []),
    ({"prompt": "Wet?", **CHATS, "passage": "Rain.", "chosen_model": "owl"}, "dpo", {}, []),
    ({"q": "Wet?", "completion": "Yes.", "checked": False}, "sft", {"prompt": "q"}, [None]),
    (
        {"prompt": "Wet?", "final.answer": "Yes.", "thought": "Rain."},
        *("sft", {"completion": "final.answer"}, [["Wet?", "<think>\nRain.\n</think>\n\nYes."]]),
    ),
]


def message_for(row, objective, columns):
    try:
        return read([row], objective, columns=columns).notes
    except InputError as error:
        return str(error)


@pytest.mark.parametrize(("row", "objective", "columns", "readings"), CASES)
def test_each_hint_gives_the_reading_that_it_promises(row, objective, columns, readings):
    message = message_for(row, objective, columns).replace("such as\n    ", "such as ")
    followed = []
    for hint in HINT.findall(message):
        settings = {"objective": objective, "columns": columns}
        for _, line in SETTING.findall(hint):
            settings |= YAML(typ="safe").load(line)
        followed.append(next(iter(read([row], **settings).said), None))
    assert followed == readings


def followed_options(text, sentence):
    """Returns what `init`'s options after this sentence make of the first row."""
    words = shlex.split(re.search(f"{sentence}(--.*)", text)[1])
    options = dict(zip(words[::2], words[1::2], strict=True))
    columns = dict(entry.split("=") for entry in options.get("--columns", "").split(",") if entry)
    return read("rows.jsonl", options.get("--objective", "dpo"), columns=columns).said[0]


def test_init_names_its_own_options_and_says_how_to_get_the_other_reading(models):
    init = ["init", "--model", models("mistral"), "--data", "rows.jsonl"]
    tiny.write_jsonl("rows.jsonl", [{"Task name": "Wet?", "responses": ["No.", "Yes."], "choice": 1}])
    refusal = cli(*init, "--columns", "prompt=Task name", code=2).stderr
    assert "under data" not in refusal and followed_options(refusal, "If 0 is .*?, use ") == PAIR

    rows = [{"instruction": f"Wet {n}?", "output": ["Yes.", "No."]} for n in range(6)]
    tiny.write_jsonl("rows.jsonl", rows)
    printed = cli(*init)
    assert load_spec("sweep.yaml").train.objective == "dpo"
    assert "all right answers, remove sweep.yaml and run init with --objective sft" in printed.stdout + printed.stderr


def test_a_loss_set_gets_no_hint_that_would_change_the_study(models):
    metrics = {"other": {"kind": "loss", "data": tiny.write_jsonl("other.jsonl", tiny.preferences(3))}}
    spec = load_spec(objectives.spec_for(models("mistral"), "dpo", metrics=metrics))
    with pytest.raises(
        InputError, match=r"(?s)other.jsonl:1: .* preference pair.* Rename the file's columns"
    ) as caught:
        LossSet(*located(spec, None), "other", chained=None).prepare(None)
    assert "rite under" not in str(caught.value)


def test_for_a_setting_that_init_has_no_option_for_it_shows_a_spec_to_put_it_in():
    draft = {
        "model": {"name": "org/model"},
        "data": {"train": "rows.jsonl", "columns": {}},
        "train": {"objective": "dpo"},
    }
    tiny.write_jsonl("rows.jsonl", tiny.preferences(3))
    message = hints.in_error("data.train: 9 rows are too long. Set data.too_long: drop.", draft)
    Path("sweep.yaml").write_text(message.partition("which begins:\n")[2])
    assert message.startswith("--data: 9 rows") and load_spec("sweep.yaml").train.objective == "dpo"
    of_a_file = "/home/data.train.csv: cannot be read."
    assert hints.in_error(of_a_file, draft) == of_a_file
