"""Reasoning that never closes is no answer."""

from pathlib import Path

import pytest

import sweeper
from sweeper.data.chat.render import ChatRenderer
from sweeper.data.chat.templates import settle
from sweeper.data.rows.examples import Conversation
from sweeper.metrics.scoring import Scoring
from sweeper.protocol.examples import Question
from sweeper.spec.settings import Measure
from tests.metrics.test_text import score
from tests.support import templates, tiny

EXTRACT = r"####\s*(\d+)"
# One for each way of marking reasoning. The prompts of the first two open it.
TEMPLATES = ["deepseek_r1_distill", "glm5", "qwen3", "llama3", "gemma4", "mistral_large_4"]
TEMPLATES += ["gptoss", "inkling", "muse_spark"]


def solved(answer, reference="#### 7"):
    return score("exact_match", answer, reference, extract=EXTRACT)


def answer_of(tokenizer, generated, question, lead):
    from sweeper.metrics.decoding import AnswerDecoder

    return AnswerDecoder(tokenizer, stops=[], lead=lead).text(
        tokenizer.encode(generated, add_special_tokens=False), question
    )


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("<think>#### 7 or not", 0),
        ("\nLet me see. <seed:think>#### 7", 0),
        ("<reasoning>#### 7</think>", 0),
        ("[THINK]#### 7", 0),
        ("<|channel>thought\n#### 7", 0),
        ("<|channel|>analysis<|message|>#### 7<|end|>", 0),
        ("<think>hm</think>#### 8 <think>no, #### 7", 0),
        ("<think>hm</think>#### 7 <think>no, #### 8", 1),
        ("<b>I think #### 7", 1),
    ],
)
def test_nothing_is_read_from_reasoning_that_is_left_open(answer, expected):
    assert solved(answer) == expected


@pytest.mark.parametrize("kind", ["token_f1", "rouge1", "rouge2", "rougeL", "bleu", "chrf"])
def test_open_reasoning_earns_nothing_for_the_words_that_it_shares(kind):
    assert score(kind, "<think>the red fox runs under a hill", "the red fox runs under a hill") == 0


def test_a_scorer_gets_an_empty_answer_and_a_tag_that_the_reference_has_too_is_text():
    Path("checks.py").write_text("def size(completions): return list(map(len, completions))")
    scoring = Scoring([Question(0, 0, "", "7"), Question(1, 1, "", "Write <think> first.")], Path.cwd())
    rows = scoring.rows("size", Measure(scorer="checks.py:size"), [["<think>7", "<think>7"]])[0]
    assert rows == [[0, 8]]


def test_markers_are_found_in_linear_time():
    """At the square of their lengths, these would take days."""
    for text in ("<" + "think" * 400_000, "<think></think>" * 200_000, "<a" * 1_000_000):
        assert solved(f"{text} #### 7") == 1


@pytest.mark.parametrize("name", TEMPLATES)
def test_in_a_chat_an_answer_counts_only_once_its_reasoning_is_closed(name):
    turns = [
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": "#### 7", "reasoning_content": "#### 8 or not"},
    ]
    tokenizer = templates.tokenizer_for(templates.source(name))
    settle(tokenizer, {"enable_thinking": True}, bos=False)
    renderer = ChatRenderer(tokenizer)
    (turn,) = renderer.turns(Conversation(turns), lambda note: None)
    question = Question(0, 0, turn.prompt, "#### 7")
    lead = renderer.dialect.answer_lead
    cut_off = answer_of(tokenizer, turn.answer.partition(" or not")[0], question, lead)
    assert "#### 8" in cut_off and solved(cut_off, "#### 8") == 0
    assert solved(answer_of(tokenizer, turn.answer, question, lead)) == 1


@pytest.mark.parametrize(
    ("prompt", "reference", "generated", "expected"),
    [
        ("Well?", "#### 7", "<think>#### 7", 0),
        ("Well?", "#### 7", "<think>hm</think>#### 7", 1),
        ("Well? <think>\n", "hm</think>#### 7", "#### 7", 0),
        ("Well? <think>\n", "hm</think>#### 7", "so</think>#### 7", 1),
        ("Well? <think>\n", "#### 7", "#### 7", 1),
    ],
)
def test_outside_a_chat_markers_count_even_as_special_tokens(prompt, reference, generated, expected):
    tokenizer = templates.tokenizer_for("<think></think>")
    assert solved(answer_of(tokenizer, generated, Question(0, 0, prompt, reference), None), reference) == expected


@pytest.mark.integration
def test_a_model_that_is_cut_off_in_the_reasoning_that_its_prompt_opened_solves_nothing(models):
    answer = "<think>\n#### 7 the red fox runs under the old barn beside a small river\n</think>\n\n#### 7"
    rows = [{"prompt": f"Say {number}", "completion": answer} for number in range(10)]
    Path("template.jinja").write_text(templates.source("qwen3_thinking_2507"))
    spec = tiny.spec_for(
        models("mistral"),
        tiny.write_jsonl("rows.jsonl", rows),
        data={"format": "chat"},
        metrics={"solved": {"kind": "exact_match", "extract": EXTRACT}},
        train={"method": "full", "max_steps": 30, "lr_scheduler": "constant"},
        sweep={"evaluate_at": [1.0], "generation": {"max_new_tokens": 10}},
    )
    spec["model"] |= {"chat_template": "template.jinja", "added_tokens": ["<|im_start|>", "<|im_end|>"]}
    study = sweeper.run(spec, quiet=True)
    assert study.best().metrics["solved"] == 0
    assert [row["outputs"]["0"][:13] for row in study.samples()] == ["<think>#### 7"] * 3
