"""Conversations in each vendor's shape give the same messages, and those the right tokens."""

import json
from pathlib import Path
from string import printable

import pyarrow
import pyarrow.parquet
import pytest

from sweeper import InputError
from sweeper.api.data import prepare_data
from sweeper.spec import load_spec
from tests.data.test_readers import read, read_rows
from tests.support import templates, tiny
from tests.support.commands import cli, write_spec

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "rain", "description": "Millimetres.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "rain", "arguments": {"city": "Oslo", "days": 2}}
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
ASKED, TOLD = {"role": "user", "content": "Wet?"}, {"role": "assistant", "content": "Yes."}
LOOP = [
    {"role": "system", "content": "Be brief."},
    ASKED,
    {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": '{"mm": 4}', "name": "rain"},
    TOLD,
]
PUBLISHED = {
    "tool_calls": {
        "messages": [*LOOP[:2], {"role": "assistant", "tool_calls": [{"function": AS_TEXT}]}, *LOOP[3:]],
        "tools": TOOLS,
    },
    "function_call": {
        "messages": [
            *LOOP[:2],
            {"role": "assistant", "content": None, "function_call": AS_TEXT},
            {"role": "function", "name": "rain", "content": '{"mm": 4}'},
            TOLD,
        ],
        "functions": [FUNCTION],
    },
    "responses": {
        "messages": [
            {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
            ASKED,
            {"type": "function_call", **AS_TEXT},
            {"type": "function_call_output", "output": '{"mm": 4}'},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Yes.", "annotations": []}]},
        ],
        "tools": [{"type": "function", **FUNCTION}],
    },
    "sharegpt": {
        "conversations": [
            {"from": speaker, "value": value}
            for speaker, value in (
                ("human", "Wet?"),
                ("function_call", json.dumps(CALL)),
                ("observation", '{"mm": 4}'),
                ("gpt", "Yes."),
            )
        ],
        "system": "Be brief.",
        "tools": json.dumps([FUNCTION]),
    },
    "gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Wet?"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "rain", "args": CALL["arguments"]}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "rain", "response": {"mm": 4}}}]},
            {"role": "model", "parts": [{"text": "Yes."}]},
        ],
        "tools": [{"functionDeclarations": [FUNCTION]}],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "Be brief."}],
        "messages": [
            {"role": "user", "content": [{"text": "Wet?"}]},
            {"role": "assistant", "content": [{"toolUse": {"name": "rain", "input": CALL["arguments"]}}]},
            {"role": "user", "content": [{"toolResult": {"content": [{"json": {"mm": 4}}]}}]},
            {"role": "assistant", "content": [{"text": "Yes."}]},
        ],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "rain", "description": "Millimetres.", "inputSchema": {"json": SCHEMA}}}]
        },
    },
    "anthropic": {
        "system": "Be brief.",
        "messages": [
            ASKED,
            {"role": "assistant", "content": [{"type": "tool_use", "name": "rain", "input": CALL["arguments"]}]},
            {"role": "user", "content": [{"type": "tool_result", "content": '{"mm": 4}'}]},
            TOLD,
        ],
        "tools": [{"name": "rain", "description": "Millimetres.", "input_schema": SCHEMA}],
    },
}


def tokenised(template, rows, model=None, **data):
    """With `template` as the model's own."""
    source = templates.source(template) if template in templates.NAMES else template
    file = rows if isinstance(rows, str) else tiny.write_jsonl("rows.jsonl", rows)
    sections = {"model": model or {}, "data": {"eval": file, "overlap": "keep", **data}}
    prepared = prepare_data(tiny.spec_for(templates.model_with(source, "model"), file, **sections))
    tokenised.notes = "\n".join(prepared.read_summary().warnings())
    tokenised.prepared = prepared
    return templates.marked(prepared)


@pytest.mark.parametrize("vendor", PUBLISHED)
def test_each_vendors_tool_calls_give_the_same_tokens(vendor):
    from transformers import AutoTokenizer

    (text,) = tokenised("qwen2_5", [PUBLISHED[vendor]])
    expected = AutoTokenizer.from_pretrained("model").apply_chat_template(LOOP, tools=TOOLS, tokenize=False)
    assert text.replace("«", "").replace("»", "") == expected and "not read" not in tokenised.notes
    assert templates.targets([text]) == [f"<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>", "Yes.<|im_end|>"]


def test_calls_that_are_listed_as_turns_of_their_own_are_one_turn():
    turns = [ASKED, TOLD, *[{"role": "tool_call", "content": json.dumps(CALL)}] * 2]
    assert read_rows({"messages": turns})[0].messages == [ASKED, TOLD | {"tool_calls": LOOP[2]["tool_calls"] * 2}]
    with pytest.raises(InputError, match=r"messages\[1\] must be a call such as"):
        read_rows({"messages": [ASKED, {"role": "function_call", "content": "rain(Oslo)"}]})


@pytest.mark.parametrize("through", ["parquet", "datasets", "jsonl"])
def test_arrows_padding_is_not_trained(through):
    import datasets

    other = {
        "name": "tide",
        "description": "Hours.",
        "parameters": SCHEMA | {"properties": {"day": {"type": "string"}}},
    }
    rows = [
        {
            "messages": [ASKED, {"role": "assistant", "content": "", "tool_calls": [{"function": call}]}],
            "tools": [{"type": "function", "function": function}],
        }
        for function, call in (
            (FUNCTION, {"name": "rain", "arguments": {"city": "Oslo"}}),
            (other, {"name": "tide", "arguments": {"day": "Monday"}}),
        )
    ]
    expected, table = tokenised("qwen2_5", rows), pyarrow.Table.from_pylist(rows)
    assert "'day': None" in str(table.to_pylist())
    pyarrow.parquet.write_table(table, "parquet")
    datasets.Dataset(table).save_to_disk("datasets")
    tiny.write_jsonl("jsonl", table.to_pylist())
    assert tokenised("qwen2_5", through) == expected


def test_turns_that_arrow_keeps_as_json_text_are_read_as_turns():
    kind = pyarrow.list_(pyarrow.json_())
    column = pyarrow.array([[json.dumps(ASKED), json.dumps(TOLD)]]).cast(kind)
    pyarrow.parquet.write_table(pyarrow.table({"messages": column}), "rows.parquet")
    assert read("rows.parquet")[0].messages == [ASKED, TOLD]


@pytest.mark.parametrize(
    "turn",
    [
        TOLD | {"reasoning_content": "Clouds."},
        TOLD | {"thinking": "Clouds.", "reasoning": "Clouds."},
        TOLD | {"content": "<think>\nClouds.\n</think>\n\nYes."},
        TOLD | {"content": [{"type": "reasoning", "value": "Clouds."}, {"type": "text", "value": "Yes."}]},
        TOLD | {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Clouds."}]}, "Yes."]},
        TOLD | {"content": [{"reasoningContent": {"reasoningText": {"text": "Clouds."}}}, {"text": "Yes."}]},
        {"role": "model", "parts": [{"text": "Clouds.", "thought": True}, {"text": "Yes."}]},
    ],
)
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen3", "assistant\n«<think>\nClouds.\n</think>\n\nYes.<|im_end|>»\n"),
        ("smollm2", "assistant\n«<think>\nClouds.\n</think>\n\nYes.<|im_end|>»\n"),
        ("deepseek_r1_distill", "<think>\n«Clouds.\n</think>\n\nYes.<｜end▁of▁sentence｜>»"),  # noqa: RUF001
        (
            "gptoss",
            "«<|channel|>analysis<|message|>Clouds.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>»",
        ),
    ],
    ids=["field", "no place", "cut out", "channel"],
)
def test_reasoning_is_a_target_in_the_templates_own_form(turn, template, expected):
    (text,) = tokenised(template, [{"messages": [ASKED, turn]}])
    assert text.endswith(expected) and "not read" not in tokenised.notes
    assert tokenised.prepared.split("eval").answer(0).strip() == "Yes."


def test_a_rewritten_conversation_is_split_and_stays_on_one_side():
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"{n}?"},
                TOLD | {"thinking": "A."},
                ASKED,
                TOLD | {"thinking": "B."},
            ]
        }
        for n in range(20)
    ]
    texts = tokenised("qwen3", rows, eval=0.3)
    assert len(texts) == 28 and "20 conversations became several examples" in tokenised.notes
    for first, second in zip(texts[0::2], texts[1::2], strict=True):
        asked = first.partition("«")[0]
        assert first == f"{asked}«<think>\nA.\n</think>\n\nYes.<|im_end|>»"
        assert second.startswith(f"{asked}Yes.<|im_end|>") and "«<think>\nB.\n" in second
    everything = "".join(templates.targets(tokenised("qwen3", rows[:1], loss_on="all")))
    assert [everything.count(text) for text in ("0?", "A.", "Wet?", "B.", "Yes.")] == [1, 1, 1, 1, 2]


def test_template_values_shape_the_tokens_and_travel_with_the_tokenizer():
    from transformers import AutoTokenizer

    off = {"chat_template_args": {"enable_thinking": False, "efort": "low"}}
    (text,) = tokenised("qwen3", [{"messages": [ASKED, TOLD]}], off)
    assert text.endswith("</think>\n\n«Yes.<|im_end|>»\n") and "efort has no effect" in tokenised.notes
    ask = AutoTokenizer.from_pretrained(tokenised.prepared.tokenizer).apply_chat_template
    assert ask([ASKED], add_generation_prompt=True, tokenize=False) == text.partition("«")[0]
    assert "</think>" not in ask([ASKED], add_generation_prompt=True, tokenize=False, enable_thinking=True)
    with pytest.raises(InputError, match=r"rows.jsonl:1: this row has reasoning.*\{enable_thinking: true\}"):
        tokenised("qwen3", [{"messages": [ASKED, TOLD | {"thinking": "Clouds."}]}], off)


def test_a_dated_template_is_dated_the_same_in_training_and_afterwards():
    from transformers import AutoTokenizer

    dated = (
        "{% set form = '%A %-d %B %Y' %}{{ strftime_now(form) }}.{% for m in messages %} {{ m.content }}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}{% endif %}"
    )
    assert tokenised(dated, [{"messages": [ASKED, TOLD]}]) == ["Wednesday 1 January 2025. Wet?</s>« Yes.</s>»"]
    saved = AutoTokenizer.from_pretrained(tokenised.prepared.tokenizer)
    assert saved.apply_chat_template([ASKED], tokenize=False) == "Wednesday 1 January 2025. Wet?</s>"


def test_a_token_that_would_straddle_the_prompts_end_leaves_every_prompt_as_at_inference():
    from transformers import AutoTokenizer

    spaced = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    spaced += "{% if add_generation_prompt %}assistant: {% endif %}"
    turns = ["red", "fox", "old", "owl"]
    assert templates.targets(tokenised(spaced, [turns, turns])[:2]) == ["fox</s>", "owl</s>"]
    ask = AutoTokenizer.from_pretrained("model").apply_chat_template
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    for number, asked in enumerate((messages[:1], messages[:3])):
        example = tokenised.prepared.split("train")[number]
        assert example.ids[~example.mask].tolist() == ask(asked, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    "flag",
    [
        *({name: False} for name in ("train", "training", "trainable", "loss")),
        *({name: 0} for name in ("weight", "loss_mask", "step_loss_mask")),
        {"loss_weight": 0.0},
        {"masked": True},
    ],
    ids=str,
)
def test_a_flagged_turn_is_context_only(flag):
    (text,) = tokenised("smollm2", [{"messages": [ASKED | flag, TOLD | {"content": "No."} | flag, ASKED, TOLD]}])
    assert templates.targets([text]) == ["Yes.<|im_end|>"] and "No." in text and "not read" not in tokenised.notes


def test_every_key_that_is_not_read_is_named():
    turns = [ASKED | {"name": "ada", "sent": "noon", "empty": None}, TOLD | {"weight": 0.5}]
    tokenised("smollm2", [{"messages": turns}])
    assert all(f"the key {name}," in tokenised.notes for name in ("name", "sent", "weight"))
    assert "empty" not in tokenised.notes


def test_a_stop_token_in_an_answer_stops_it_once_and_only_at_its_end():
    rows = [{"messages": [ASKED, TOLD | {"content": text}]} for text in ("Yes.<|im_end|>\n", "Type <|im_end|> now.")]
    assert templates.targets(tokenised("qwen2_5", rows)) == ["Yes.<|im_end|>", "Type <|im_end|> now.<|im_end|>"]
    for example in tokenised.prepared.split("train").labelled(False):
        said = [label for label in example["labels"] if label != -100]
        assert said.count(said[-1]) == 1


def test_a_template_that_loses_or_repeats_a_text_is_refused():
    turns = "{% for m in messages %}{{ m.role }}\nTEXT{{ eos_token }}{% endfor %}"
    for text, words in {
        "{{ m.content if m.role == 'assistant' }}": "leaves out turn 1, from the user",
        "{{ m.content }}{{ m.content }}": "repeats the text of turn 2",
        "{{ m.content | replace('Yes', '') }}": "cuts the text of turn 2",
        "{{ messages[0].content if m.role == 'assistant' }}{{ m.content }}": "turn 1, from the user, inside an answer",
    }.items():
        with pytest.raises(InputError, match=rf"rows.jsonl:1: .*{words}.*model.chat_template"):
            tokenised(
                turns.replace("TEXT", text) + "{{ add_generation_prompt and '' or '' }}", [{"messages": [ASKED, TOLD]}]
            )


def test_a_system_prompt_that_moves_to_the_last_question_is_before_each_answer():
    moving = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content + ' ' if loop.last }}"
        "{{ m.content }}[/INST]{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    assert tokenised(moving, [{"messages": [LOOP[0], ASKED, TOLD, ASKED, TOLD]}]) == [
        "[INST]Be brief. Wet?[/INST]«Yes.</s>»",
        "[INST]Wet?[/INST]Yes.</s>[INST]Be brief. Wet?[/INST]«Yes.</s>»",
    ]


def test_data_system_is_for_the_rows_that_have_none():
    rows = [
        {"messages": [ASKED, TOLD]},
        {"messages": [LOOP[0], ASKED, TOLD]},
        {"messages": [ASKED, TOLD], "system": "A"},
    ]
    assert [chat.messages[0]["content"] for chat in read_rows(*rows, system="007")] == ["007", "Be brief.", "A"]
    assert read_rows({"prompt": "a", "completion": "b"}, system="007")[0].prompt == "007\n\na"


def test_a_named_template_brings_its_markers(models):
    file = tiny.write_jsonl("rows.jsonl", [{"messages": [ASKED, TOLD]}])
    spec = write_spec(tiny.spec_for(models("mistral"), file, data={"eval": file, "overlap": "keep"}))
    for name, stop in (("chatml", "<|im_end|>"), ("gemma3", "<end_of_turn>")):
        prepared = prepare_data(spec, [f"model.chat_template={name}"])
        assert templates.targets(templates.marked(prepared)) == [f"Yes.{stop}"]
        example = prepared.split("train")[0]
        assert example.ids[example.mask][-1] in prepared.trained_tokens()
    assert "Did you mean chatml?" in cli("check", spec, "--set", "model.chat_template=chat_ml", code=2).stderr


@pytest.mark.integration
def test_init_uses_the_models_template_and_names_what_it_does_not_read(models):
    tiny.build_model("mistral", "model")
    Path("model/chat_template.jinja").write_text(templates.source("qwen3_5_nothink"))
    rows = [row | {"completion": f"<think>Hm.</think>{row['completion']}", "topic": "a"} for row in tiny.pairs(20)]
    said = cli("init", "--model", "model", "--data", tiny.write_jsonl("rows.jsonl", rows)).stdout
    spec = load_spec("sweep.yaml")
    assert (
        spec.model.chat_template_args == {"enable_thinking": True} and "read as chat" in Path("sweep.yaml").read_text()
    )
    assert "column topic, which is not read" in said and "joined" not in said + cli("data", "sweep.yaml").stdout


def test_prompts_that_are_already_in_the_template_are_not_put_in_it_again():
    row = {"prompt": "<|im_start|>user\nWet?<|im_end|>\n<|im_start|>assistant\n", "completion": "Yes."}
    assert tokenised("smollm2", [row]) == [f"<s>{row['prompt']}«Yes.</s>»"]


@pytest.mark.parametrize("template", ["plain", "chatml", "mistral_v3", "llava_next"])
@pytest.mark.parametrize("spaces", ["first", "always"])
def test_sentencepiece_gives_the_ids_of_inference(template, spaces):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(prepend_scheme=spaces), decoders.Metaspace()
    trainer = trainers.BpeTrainer(show_progress=False, special_tokens=["<s>", "</s>"], initial_alphabet=list(printable))
    core.train_from_iterator([" ".join(tiny.WORDS), "### [INST] User:"], trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>").save_pretrained("model")
    Path("model/config.json").write_text('{"model_type": "gpt_neox"}')
    texts = ["red", "fox", "old", "owl"]
    file = tiny.write_jsonl("rows.jsonl", [{"messages": texts}])
    prepared = prepare_data(
        tiny.spec_for("model", file, model={"chat_template": template}, data={"eval": file, "overlap": "keep"})
    )
    tokenizer, split = AutoTokenizer.from_pretrained(prepared.tokenizer), prepared.split("train")
    contents = [[{"type": "text", "text": text}] if template == "llava_next" else text for text in texts]
    messages = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    prompts = [
        example.ids[:at].tolist()
        for example in map(split.__getitem__, range(len(split)))
        for at in range(1, len(example.ids))
        if example.mask[at] and not example.mask[at - 1]
    ]
    asked = [tokenizer.apply_chat_template(messages[:n], add_generation_prompt=True)["input_ids"] for n in (1, 3)]
    assert prompts == asked and all(ids.count(0) == 1 and ids[0] == 0 for ids in asked)
