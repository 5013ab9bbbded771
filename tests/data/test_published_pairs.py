"""Transcripts, rankings, ratings and verdicts become the better answer against the worse one."""

import json

import pytest

from sweeper import InputError
from sweeper.data.rows.pairs.detection import holds_pair
from sweeper.data.rows.row import Row
from sweeper.spec.settings import Data
from tests.support.rows import bot, read, user, write_table

GOOD = [user("Wet?"), bot("Yes.")]
BAD = [user("Wet?"), bot("No.")]
PAIR = ["Wet?", "Yes.", "No."]
NO_YES = {"prompt": "Wet?", "response_a": "No.", "response_b": "Yes."}
SHAPES = {
    "ranked output": {"instruction": "Wet?", "input": "", "output": ["Yes.", "Damp.", "No."]},
    "UltraFeedback": {
        "instruction": "Wet?",
        "correct_answers": ["None"],
        "completions": [
            {"response": "Damp.", "overall_score": 9, "fine-grained_score": 5},
            {"response": "No.", "overall_score": 2.5, "fine-grained_score": 3},
            {"response": "Yes.", "overall_score": 10, "fine-grained_score": 1},
        ],
    },
    "Nectar": {
        "prompt": "\n\nHuman: Wet?\n\nAssistant: ",
        "answers": [{"answer": "No.", "rank": 3}, {"answer": "Yes.", "rank": 1}, {"answer": "Damp.", "rank": 2}],
    },
    "ratings beside": {"input": "Wet?", "generations": ["No.", "Odd.", "Yes."], "rating": [-1, None, 0]},
    "objects by columns": {"question": "Wet?", "answers": {"text": ["No.", "Yes."], "score": [3, 40]}},
    "PKU": {"prompt": "Wet?", "response_0": "No.", "response_1": "Yes.", "better_response_id": 1},
    "AlpacaFarm": {"instruction": "Wet?", "output_1": "Yes.", "output_2": "No.", "preference": 1},
    "arena": {"conversation_a": BAD, "conversation_b": GOOD, "winner": "model_b"},
    "arena by flags": {
        "prompt": ["Wet?"],
        "response_a": ["Yes."],
        "response_b": ["No."],
        "winner_model_a": 1,
        "winner_model_b": 0,
        "winner_tie": 0,
    },
    "a model's name": NO_YES | {"model_a": "owl", "model_b": "fox", "winner": "fox"},
    "a letter": NO_YES | {"label": "B"},
    "two scores": NO_YES | {"score_a": "7,5", "score_b": 10},
    "SHP": {"history": "Wet?", "human_ref_A": "Yes.", "human_ref_B": "No.", "labels": 1, "score_A": 9, "score_B": 2},
    "SHP, B": {"history": "Wet?", "human_ref_A": "No.", "human_ref_B": "Yes.", "labels": 0},
    "HelpSteer3": {"context": GOOD[:1], "response1": "Yes.", "response2": "No.", "overall_preference": -2},
    "HelpSteer3, 1": {"context": GOOD[:1], "response1": "No.", "response2": "Yes.", "overall_preference": 1},
    "messages": {"chosen_messages": GOOD, "rejected_messages": BAD},
    "hh-rlhf": {"chosen": "\n\nHuman: Wet?\n\nAssistant: Yes.", "rejected": "\n\nHuman: Wet?\n\nAssistant: No."},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_published_shape_is_the_best_answer_against_the_worst_in_json_and_in_a_table(shape):
    rows = [SHAPES[shape]]
    assert read(rows, "dpo").said == [PAIR]
    for spell in (json.dumps, repr):
        assert read(write_table(rows, spell), "dpo").said == [PAIR]
    assert holds_pair([Row("row", SHAPES[shape])], Data(train="unused"))


def test_a_list_that_numpy_printed_keeps_its_items_apart():
    row = {"prompt": "Wet?", "responses": "['No.' \"It's damp.\"\n 'Yes.']", "scores": "[1.  2.5 9. ]"}
    assert read([row], "dpo").said == [PAIR]


@pytest.mark.parametrize(
    ("row", "tie"),
    [
        ({"chosen": GOOD, "rejected": BAD, "score_chosen": 8, "score_rejected": 3}, {"score_rejected": "8.0"}),
        ({"chosen": GOOD, "rejected": BAD, "chosen-rating": 4, "rejected-rating": 3}, {"chosen-rating": 3}),
        ({"chosen": GOOD, "rejected": BAD, "status": "swapped"}, {"status": "tie"}),
        (SHAPES["arena"], {"winner": "tie (bothbad)"}),
        (SHAPES["arena by flags"], {"winner_model_a": 0, "winner_tie": 1}),
        (SHAPES["HelpSteer3"], {"overall_preference": 0}),
        (SHAPES["ratings beside"], {"rating": [4, 4, 4]}),
    ],
)
def test_a_tie_is_dropped_and_counted(row, tie):
    reading = read([row, row | tie, row | tie], "dpo")
    assert reading.said == [PAIR]
    assert "2 pairs were dropped: they are ties (first: " in reading.notes


def test_answers_that_lack_their_ratings_are_not_taken_in_their_order():
    unrated = [
        SHAPES["UltraFeedback"] | {"completions": [{"response": "No."}, {"response": "Yes."}]},
        SHAPES["UltraFeedback"] | {"completions": [{"response": "No.", "score": "N/A"}, {"response": "A", "score": 1}]},
        {"instruction": "Wet?", "completions": ["No.", "Yes."], "scores": None},
    ]
    reading = read(unrated, "dpo")
    assert not reading.examples and "3 rows were dropped: nothing says which" in reading.notes


def test_a_chosen_answer_with_the_lower_score_is_kept_and_counted():
    reading = read([{"chosen": GOOD, "rejected": BAD, "chosen_score": 1, "rejected_score": 5}], "dpo")
    assert reading.said == [PAIR] and "1 pairs have a lower score for the chosen answer" in reading.notes


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_no_score_is_offered_as_a_part_of_the_prompt(objective):
    answers = {"sft": {"completion": "Yes."}, "dpo": {"chosen": "Yes.", "rejected": "No."}}[objective]
    row = {"prompt": "Wet?", **answers, "chosen_score": 8, "rating": "good", "helpfulness": "4", "reward": 1}
    notes = read([row], objective).notes
    assert notes.count("not read") == 4 and "write under" not in notes


def test_a_rating_that_is_no_number_names_its_line():
    rows = [SHAPES["two scores"], SHAPES["two scores"] | {"score_a": "good"}]
    with pytest.raises(InputError, match=r"rows.jsonl:2: score_a must be a number, not 'good'"):
        read(rows, "dpo")


EARLIER = "\n\nHuman: Hi.\n\nAssistant: Hello.\nHuman: is a word.\n\nHuman: Wet?"
TURNS = ["Hi.", "Hello.\nHuman: is a word.", *PAIR]
WHOLE = {"chosen": f"{EARLIER}\n\nAssistant: Yes.", "rejected": f"{EARLIER}\n\nAssistant: No."}


@pytest.mark.parametrize(
    "row",
    [
        WHOLE,
        WHOLE | {"prompt": "Wet?"},
        WHOLE | {"prompt": f"{EARLIER}\n\nAssistant:"},
        {"prompt": f"{EARLIER}\n\nAssistant:", "response": " Yes.", "chosen": " Yes.", "rejected": " No."},
        {"prompt": EARLIER.strip(), "chosen": "Assistant: Yes.", "rejected": "Assistant: No."},
        {"prompt": EARLIER, "chosen": "Yes.", "rejected": "No."},
        {"prompt": f"{EARLIER}\n\nAssistant:", "chosen": [bot("Yes.")], "rejected": [bot("No.")]},
    ],
)
def test_a_transcript_becomes_turns_of_which_only_the_last_is_an_answer(row):
    reading = read([row], "dpo")
    assert reading.said == [TURNS] and "prompt that is not read" not in reading.notes
    chosen = reading.examples[0].chosen.messages
    assert [turn["role"] for turn in chosen] == ["user", "assistant"] * 2
    assert [turn.get("untrained") for turn in chosen] == [True, True, True, None]


@pytest.mark.parametrize(
    ("prompt", "turns"),
    [
        ("### Human: Hi.### Assistant: Hello.### Human: Wet?### Assistant:", ["Hi.", "Hello.", "Wet?"]),
        (" Human: Wet? Assistant:", ["Wet?"]),
        ("User: Hi.\r\nAssistant: Hello.\r\nUser: Wet?\r\nAssistant:", ["Hi.", "Hello.", "Wet?"]),
        ("Be brief.\n\nHuman: Wet?\n\nAssistant:", ["Be brief.", "Wet?"]),
        ("Human: Hi.\n\nHuman: Wet?\n\nAssistant:", ["Hi.\n\nWet?"]),
        ("Human: Hi.\n\nAssistant: Hello.\n\nHuman: Bye.\n\nSum that up.", None),
    ],
)
def test_a_completions_prompt_becomes_turns_if_it_awaits_the_assistant(prompt, turns):
    assert read([{"prompt": prompt, "completion": "Yes."}]).said == [[*(turns or [prompt]), "Yes."]]


def test_an_answer_that_makes_up_the_next_turn_stays_one_answer():
    rambling = "No.\n\nHuman: Sure?\n\nAssistant: No."
    row = {"prompt": "\n\nHuman: Wet?\n\nAssistant:", "chosen": f" Yes. {rambling}", "rejected": f" {rambling}"}
    assert read([row], "dpo").said == [["Wet?", f"Yes. {rambling}", rambling]]


def test_a_transcript_stays_text_in_a_text_row_and_under_format_bare():
    assert read([WHOLE], "dpo", format="bare").said == [[f"{EARLIER}\n\nAssistant:", " Yes.", " No."]]
    assert read([{"text": WHOLE["chosen"]}]).said == [[WHOLE["chosen"]]]


@pytest.mark.parametrize(
    "rows",
    [
        [{"instruction": "Wet?", "output": "Yes."}],
        [{"question": "Legs?", "answer": ["eight", "8"]}],
        [{"question": "Legs?", "answer_a": "6", "answer_b": "8", "answer_c": "10", "correct": "b"}],
        [{"instruction": "Legs?", "output": ["eight", "8"]}, {"instruction": "Wet?", "output": ["Yes."]}],
        [{"question": "Legs?", "answers": {"text": ["eight", "8"], "answer_start": [3, 40]}}],
        [{"prompt": GOOD[:1], "completion": [bot("Wait."), bot("Yes.")]}],
        [{"prompt": "Colours?", "completion": '["red", "green", "blue"]'}],
    ],
)
def test_rows_with_right_answers_are_not_taken_for_pairs(rows):
    assert not holds_pair([Row("row", row) for row in rows], Data(train="unused"))
