"""Rewards: what a TRL reward function is given, what becomes of its values, and how it fails."""

import contextlib
import textwrap
from pathlib import Path

import psutil
import pytest
import sacrebleu
from pytest import approx

from sweeper.errors import ScorerFailed
from sweeper.metrics.decoding import AnswerDecoder
from sweeper.metrics.rewards import AnswerGroup, Rewards
from sweeper.metrics.scoring import Scoring, value_of
from sweeper.protocol.examples import Question
from sweeper.spec.settings import Measure, RewardPart
from sweeper.spec.settings.measure import RewardSum
from tests.support import templates
from tests.support.commands import wait_for

ASKED = [{"role": "user", "content": "Half of one?"}]
STATE = {"global_step": 3, "max_steps": 9, "epoch": 0.5}
TEXTS = ["<think>Halve it.</think>\\boxed{0.5}", "\\boxed{2} owl owl owl owl owl", "<think>owl"]


def group_of(texts=TEXTS, line=7, given=ASKED, **columns):
    question = Question(0, 0, "rendered", "0.5", {"prompt": given, **columns}, place=f"rows.jsonl:{line}", given=given)
    tokenizer = templates.tokenizer_for("")
    tokens = [[*tokenizer.encode(text, add_special_tokens=False), 1, 0] for text in texts]
    answered = AnswerDecoder(tokenizer, stops=[1]).answers(tokens, [question] * len(texts))
    return AnswerGroup(question, answered.answers, answered.completions, STATE)


@contextlib.contextmanager
def rewarding(source="", **measures):
    Path("mine.py").write_text(textwrap.dedent(source))
    parts = {name: RewardPart(Measure(**settings), 1.0) for name, settings in measures.items()}
    before = set(psutil.Process().children(recursive=True))
    with contextlib.closing(Rewards(parts, Path.cwd(), eval_questions=[])) as rewards:
        yield rewards
    assert set(psutil.Process().children(recursive=True)) <= before


def rewarded(rewards, group):
    return rewards.submit(group).result(lambda: None)


def test_trls_own_functions_run_unchanged_and_give_trls_values():
    import trl.rewards

    source = "from trl.rewards import get_repetition_penalty_reward\nrepeats = get_repetition_penalty_reward(2)"
    named = {name: {"reward": f"trl.rewards:{name}"} for name in ("accuracy_reward", "think_format_reward")}
    with rewarding(source, repeats={"reward": "mine.py:repeats"}, **named) as rewards:
        group = group_of(solution="$\\frac{1}{2}$")
        scores = rewarded(rewards, group).by_name
        assert rewarded(rewards, group_of(solution="none")).by_name["accuracy_reward"] == [None] * 3
    tokenizer = templates.tokenizer_for("")
    ids = [[*tokenizer.encode(text, add_special_tokens=False), 1] for text in TEXTS]
    completions = [[{"role": "assistant", "content": text}] for text in TEXTS]
    assert scores["think_format_reward"] == trl.rewards.think_format_reward(completions) == [1, 0, 0]
    assert scores["repeats"] == trl.rewards.get_repetition_penalty_reward(2)(ids) and scores["repeats"][1] < 0
    assert scores["accuracy_reward"] == [1, 0, 0]


def test_a_tokenizer_that_parses_its_answers_gives_the_message_that_trl_gives():
    from trl.chat_template_utils import add_response_schema, parse_response

    tokenizer = add_response_schema(templates.tokenizer_for(templates.source("qwen3")))
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode("<think>\nHalve it.\n</think>\n\nA half.<|im_end|>", add_special_tokens=False)
    question = Question(0, 0, prompt, "", given=ASKED)
    (message,) = AnswerDecoder(tokenizer, stops=ids[-1:]).completion(ids, question)["given"]
    assert message == parse_response(tokenizer, ids, prefix=prompt) and message["content"] == "A half."


def test_a_function_gets_what_grpotrainer_passes_in_one_process_with_one_event_loop():
    source = """
        import asyncio
        loops = []

        async def told(prompts, completions, **kwargs):
            loops.append(asyncio.get_running_loop())
            assert (prompts, completions) == (["Half?"] * 2, ["a", "b"]) and len(set(loops)) == 1
            assert sorted(kwargs) == ["completion_ids", "log_extra", "log_metric", "tests", "trainer_state"]
            assert kwargs["tests"] == [[1, 2]] * 2 and kwargs["completion_ids"][0][-1] == 1
            kwargs["log_metric"]("calls", len(loops))
            return [len(loops), kwargs["trainer_state"].global_step]
    """
    with rewarding(source, told={"reward": "mine.py:told"}) as rewards:
        group = group_of(["a", "b"], given="Half?", tests=[1, 2])
        assert [rewarded(rewards, group).sums for _ in range(2)] == [[1, 3], [2, 3]]


def test_a_built_in_and_a_scorer_reward_an_answer_as_they_score_it():
    source = "def size(completions, references): return [len(text) + len(references[0]) for text in completions]"
    measures = {"solved": {"kind": "math"}, "chrf": {"kind": "chrf"}, "size": {"scorer": "mine.py:size"}}
    with rewarding(source, **measures) as rewards:
        found = rewarded(rewards, group_of(["0.50", "0.7", "<think>0.5"]))
    chrf = [sacrebleu.sentence_chrf(text, ["0.5"]).score for text in ("0.50", "0.7", "")]
    assert found.by_name == {"solved": [1, 0, 0], "chrf": approx(chrf), "size": [7, 6, 3]}
    assert found.sums == approx([8 + chrf[0], 6 + chrf[1], 3])


def test_groups_are_taken_while_an_earlier_one_is_still_being_rewarded():
    source = """
        import pathlib, time

        def slow(completions):
            pathlib.Path("began").touch()
            while not pathlib.Path("go").exists():
                time.sleep(0.01)
            return [len(completions)] * len(completions)
    """
    with rewarding(source, slow={"reward": "mine.py:slow"}) as rewards:
        pending = [rewards.submit(group_of(["a", "b"]))]
        wait_for(Path("began").exists)
        pending += [rewards.submit(group_of(["a", "b"])) for _ in range(3)]
        Path("go").touch()
        assert [group.result(lambda: None).sums for group in pending] == [[2, 2], [6, 6], [6, 6], [6, 6]]
        Path("go").unlink()
        rewards.submit(group_of())  # a trial may end while a reward is at work


@pytest.mark.parametrize(
    ("body", "given", "expected"),
    [
        (
            "[1 / (text != 'b') for text in completions]",
            "Half?",
            r"ZeroDivisionError.*on rows.jsonl:9, with the answer 'b'",
        ),
        ("[0.0, float('nan')]", ASKED, r"returned nan for an answer to rows.jsonl:9"),
        ("[1.0]", ASKED, "returned 1 values for 2 answers"),
        ("__import__('time').sleep(60)", ASKED, r"ran past its timeout \(1s\).*given answers to rows.jsonl:9"),
        ("[len(text[0]['content']) for text in completions]", "Half?", "For messages, set data.format: chat"),
    ],
)
def test_a_failure_names_the_function_and_the_row_and_is_never_a_zero(body, given, expected):
    settings = {"reward": "mine.py:check", "timeout": 1 if "sleep" in body else 60}
    with rewarding(f"def check(completions, **kwargs): return {body}", tidy=settings) as rewards:
        for _ in range(2):
            with pytest.raises(
                ScorerFailed, match=f"(?s)^The reward function mine.py:check of metrics.tidy .*{expected}"
            ):
                rewarded(rewards, group_of(["a", "b"], line=9, given=given))


def test_the_held_out_reward_is_the_weighted_sum_without_the_answers_that_have_none():
    Path("mine.py").write_text(
        "def first(completions):\n    open('calls', 'a').write('.')\n    return [1, None, None]\n"
        "def second(completions):\n    return [10, 20, None]\n"
    )
    first, second = (Measure(reward=f"mine.py:{name}") for name in ("first", "second"))
    group = group_of()
    scoring = Scoring([group.question] * 3, Path.cwd())
    answers = ([group.texts], [group.completions])
    assert value_of(None, scoring.rows("first", first, *answers)[0][0]) == 1

    def summed(weight):
        parts = {"first": RewardPart(first, 2), "second": RewardPart(second, weight)}
        return scoring.rows("reward", RewardSum(summed=parts), *answers)

    (rows,), fingerprint = summed(0.5)
    assert rows == [7, 10, None] and value_of(None, rows) == 8.5 and Path("calls").read_text() == "."
    assert summed(0.25)[1] != fingerprint
