"""The loss falls on the right tokens."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from sweeper import InputError
from sweeper.api.data import prepare_data
from tests.support import templates, tiny
from tests.support.commands import SWEEPER, cli, cli_json, write_spec

CHATML = (
    "{% for m in messages %}<|start_header_id|>{{ m.role }}\n{{ m.content | trim }}<|eot_id|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant\n{% endif %}"
)
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}{% else %}SYSTEM{% endif %}{% endfor %}"
)
TALK = [
    {"role": role, "content": content}
    for role, content in zip(
        ("system", "user", "assistant", "user", "assistant"), ("Be brief", "fox", "fox", "owl", "red owl"), strict=True
    )
]


@pytest.fixture
def shown(models):
    """Each training example as text, with its targets in brackets."""

    def show(rows, kind="mistral", model=None, **data):
        from transformers import AutoTokenizer

        file = tiny.write_jsonl("rows.jsonl", rows)
        data = {"eval": file, "overlap": "keep", **data}
        prepared = prepare_data(tiny.spec_for(models(kind), file, model=model or {}, data=data))
        tokenizer, texts = AutoTokenizer.from_pretrained(prepared.tokenizer), templates.marked(prepared)
        if kind == "t5":
            texts = [tuple(map(tokenizer.decode, row.values())) for row in prepared.split("train").labelled(True)]
        show.notes = prepared.read_summary().warnings()
        return texts

    return show


def test_text_has_one_bos_and_an_eos_that_is_a_target_though_it_is_also_the_pad(shown):
    assert shown([{"text": "red fox"}, {"text": "<s>red fox</s>"}]) == ["<s>«red fox</s>»"] * 2


def test_special_tokens_can_be_forced_or_left_out(shown):
    assert shown([{"text": "<s>red</s>"}], add_special_tokens=True) == ["<s>«<s>red</s></s>»"]
    assert shown([{"text": "red fox"}], add_special_tokens=False) == ["red« fox»"]


def test_the_targets_are_exactly_the_completion_even_where_a_token_would_straddle_the_seam(shown):
    rows = [
        {"prompt": "red", "completion": " fox"},
        {"prompt": "red ", "completion": "fox"},
        {"prompt": "riv", "completion": "er"},
    ]
    assert shown(rows) == ["<s>red« fox</s>»", "<s>red «fox</s>»", "<s>riv«er</s>»"]
    assert shown(rows[:1], loss_on="all") == ["<s>«red fox</s>»"]
    assert shown(rows[:1], kind="t5") == [("red</s>", " fox</s>")]


def test_every_assistant_turn_and_its_end_token_are_targets_without_generation_markers(shown):
    turn = "<|start_header_id|>{}\n{}\n".format
    assert shown([{"messages": TALK}], "llama", {"chat_template": CHATML}) == [
        "<s>"
        + turn("system", "Be brief<|eot_id|>")
        + turn("user", "fox<|eot_id|>")
        + turn("assistant", "«fox<|eot_id|>»")
        + turn("user", "owl<|eot_id|>")
        + turn("assistant", "«red owl<|eot_id|>»")
    ]


@pytest.mark.parametrize("system", ["", "{{ raise_exception('no system turns') }}"], ids=["dropped", "rejected"])
def test_a_system_prompt_that_the_template_has_no_place_for_is_kept_and_reported(shown, system):
    texts = shown([{"messages": TALK}], model={"chat_template": INSTRUCT.replace("SYSTEM", system)})
    assert texts == ["<s>[INST] Be brief\n\nfox [/INST]«fox</s>»[INST] owl [/INST]«red owl</s>»"]
    assert "1 system prompts were put before the next user turn" in shown.notes[0]


def test_a_model_without_a_template_gets_the_plain_one(shown):
    assert shown([{"messages": TALK[1:3]}]) == ["<s>### User:\nfox\n\n### Assistant:\n«fox</s>»\n\n"]


def test_where_only_the_next_roles_marker_ends_a_turn_it_is_the_stop_token(shown):
    model = {
        "chat_template": "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}",
        "added_tokens": ["<user>", "<assistant>"],
    }
    texts = shown([["a", "b", "c", "d"]] * 2, model=model)
    assert texts[0] == "<s><user>a\n<assistant>«b\n<user>»c\n<assistant>«d\n<user>»"


def test_where_no_token_ends_a_turn_each_answer_gets_eos_in_an_example_of_its_own(shown):
    model = {"chat_template": "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"}
    asked = "<s>user:\na\nassistant:\n"
    assert shown([["a", "b", "c", "d"]] * 2, model=model)[:2] == [
        f"{asked}«b</s>»",
        f"{asked}b\nuser:\nc\nassistant:\n«d</s>»",
    ]


def test_tool_calls_are_targets_and_tool_results_are_not(shown):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        TALK[1],
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        TALK[2],
    ]
    printing = CHATML.replace(
        "{{ m.content | trim }}", "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
    )
    for template in (printing, CHATML):
        (text,) = shown([{"messages": messages}], "llama", {"chat_template": template})
        assert [part.split("»")[0] for part in text.split("«")[1:]] == [
            '{"name": "add", "arguments": {"a": 1}}<|eot_id|>',
            "fox<|eot_id|>",
        ]


def test_a_truncated_example_gets_no_eos_and_split_text_loses_no_target(shown):
    rows = [{"text": "red fox owl cat runs"}]
    assert shown(rows, max_length=4, too_long="truncate") == ["<s>«red fox owl»"]
    assert shown(rows, max_length=4, too_long="split") == ["<s>«red fox owl»", " owl« cat runs</s>»"]
    with pytest.raises(InputError, match=r"rows.jsonl:1: 7 tokens, above data.max_length \(4\)"):
        shown(rows, max_length=4, too_long="error")


def test_prompt_and_completion_have_limits_of_their_own(shown):
    rows = [{"prompt": "red fox owl", "completion": " cat runs over"}, {"prompt": "red", "completion": " cat"}]
    limits = {"max_prompt_length": 3, "max_completion_length": 2}
    assert shown(rows, too_long="truncate", **limits) == ["<s> fox owl« cat runs»", "<s>red« cat</s>»"]
    assert shown(rows, too_long="drop", **limits) == ["<s>red« cat</s>»"]


def test_rows_without_a_target_are_counted_and_nothing_left_is_an_error(shown):
    rows = [
        {"prompt": "red", "completion": " fox"},
        {"prompt": "red", "completion": None},
        {"prompt": "red fox owl", "completion": " a"},
    ]
    assert len(shown(rows, max_length=4, too_long="truncate")) == 1
    assert any("1 rows were dropped: they have no target" in note and "rows.jsonl:2" in note for note in shown.notes)
    assert any("1 rows were dropped: no target is left" in note and "rows.jsonl:3" in note for note in shown.notes)
    with pytest.raises(InputError, match=r"(?s)Nothing is left of data.train.*no target"):
        shown([{"messages": TALK[:2]}])


def dump(spec, split, *more):
    return [json.loads(line) for line in cli("data", spec, "--dump", split, *more).stdout.splitlines()]


def test_the_split_is_seeded_and_keeps_equal_prompts_on_one_side(models):
    rows = [row | {"completion": f" {word}"} for row in tiny.pairs(50) for word in ("red", "blue")]
    spec = write_spec(tiny.spec_for(models("mistral"), tiny.write_jsonl("rows.jsonl", rows)))
    train, held = ({tuple(row["input_ids"][:-2]) for row in dump(spec, split)} for split in ("train", "eval"))
    assert (len(train), len(held), train & held) == (35, 15, set())
    assert dump(spec, "eval") == dump(spec, "eval", "--set", "study=other") != dump(spec, "eval", "--set", "seed=1")
    assert len(dump(spec, "train", "--set", "data.max_train_examples=9")) == 9
    assert cli_json("data", spec)["overlap"] == 0
    assert cli_json("data", spec, "--set", "data.eval=rows.jsonl", "--set", "data.overlap=keep")["overlap"] == 100
    assert "⟦ red</s>⟧" in cli("data", spec).stdout


def test_data_is_tokenised_once_and_again_only_when_its_bytes_change(models, monkeypatch):
    spec = tiny.spec_for(models("mistral"), tiny.write_jsonl("rows.jsonl", tiny.pairs(10)))
    first = prepare_data(spec)
    with monkeypatch.context() as patch:
        patch.delattr("sweeper.data.tokens.pools.Encoder")
        assert prepare_data(spec) == first
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("Say", "Tell"))
    assert prepare_data(spec).digest() != first.digest()


@pytest.mark.integration
@pytest.mark.parametrize(("kind", "trusted"), [("mistral", False), ("t5", False), ("mistral", True)])
def test_the_program_makes_the_same_tokens_without_torch_unless_a_models_code_may_need_it(models, kind, trusted):
    spec = tiny.spec_for(models(kind), tiny.write_jsonl("rows.jsonl", tiny.pairs(20)))
    spec["model"]["trust_remote_code"] = trusted
    dump = ["data", write_spec(spec), "--dump", "train"]
    variables = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([*SWEEPER, *dump], capture_output=True, text=True, env=variables, check=True)
    assert ("torch._C" in done.stderr, "PyTorch was not found" in done.stderr) == (trusted, False)
    assert done.stdout.count("input_ids") > 10 and done.stdout == cli(*dump, "--set", "study=other").stdout


@pytest.mark.parametrize(
    "row",
    [
        lambda text: {"text": text},
        lambda text: {"prompt": "red", "completion": text},
        lambda text: {"messages": ["red", text]},
        lambda text: {"messages": ["red", "fox", text, "owl"]},
        lambda text: {"messages": text.split()},
    ],
    ids=["text", "completion", "answer", "question", "turns"],
)
def test_a_huge_row_costs_what_its_beginning_does_and_gives_the_same_tokens(shown, row, monkeypatch):
    from transformers import PreTrainedTokenizerFast

    rng = random.Random(0)
    text = " ".join(rng.choices(tiny.WORDS, k=100_000))
    cut = {"max_length": 64, "too_long": "truncate"}
    expected, seen, call = shown([row(text[:600])], **cut), [], PreTrainedTokenizerFast.__call__
    monkeypatch.setattr(PreTrainedTokenizerFast, "__call__", lambda *a, **k: seen.append(str(a[1])) or call(*a, **k))
    assert shown([row(text)], **cut) == expected and 0 < sum(map(len, seen)) < 50_000
    assert "1 rows were truncated" in "".join(shown.notes)


def test_rows_that_run_together_are_reported(shown):
    shown([{"prompt": "red", "completion": " fox"}, {"prompt": "red", "completion": "fox"}])
    assert "1 rows have a prompt and a completion that are joined with nothing" in shown.notes[0]
    assert "rows.jsonl:2" in shown.notes[0] and "format: chat" in shown.notes[0]


def test_a_list_of_sources_is_their_union(models):
    rows = tiny.pairs(30)
    Path("b.csv").write_text(
        "question,answer\n" + "".join(f"{row['prompt']},{row['completion']}\n" for row in rows[20:])
    )
    tiny.write_jsonl("a.jsonl", rows[:20])
    spec = write_spec(tiny.spec_for(models("mistral"), tiny.write_jsonl("all.jsonl", rows)))
    assert dump(spec, "train", "--set", "data.train=[a.jsonl, b.csv]") == dump(spec, "train")
    assert "c.csv does not exist" in cli("check", spec, "--set", "data.train=[a.jsonl, c.csv]", code=2).stderr
    assert (
        "Did you mean split?" in cli("check", spec, "--set", "data.train=[a.jsonl, {hub: a, splt: b}]", code=2).stderr
    )
