"""`kind: math`."""

from pathlib import Path

from sweeper.metrics.scoring import Scoring
from sweeper.protocol.examples import Question
from sweeper.spec.settings import Measure

WORKED = "She has $2 a day, and 9 * 2 = $<<9*2=18>>18 in all. That is $18 for 9 days.\n#### 18"
RIGHT = [
    ("#### $18", WORKED),
    ("So she makes $18 every day.", WORKED),
    ("It is 2 * 9.\n#### 18 dollars", WORKED),
    ("#### 18\nI hope that these 2 steps help!", WORKED),
    ("#### Step 1\nTake 9.\n#### 2. Double it\nThe answer is 18.", WORKED),
    ("#### 9\nNo, wait: $\\boxed{18}$", WORKED),
    ("<think>#### 17</think>It is 18", WORKED),
    ("maybe \\boxed{17}</think>**18**", WORKED),
    ("#### 42.", "#### 42"),
    ("**#### 12**", "#### 12"),
    ("#### 70,000", "#### 70000"),
    ("#### 29.00", "#### 29"),
    ("#### 1/2", "#### 0.5"),
    ("9 + 8 = 17", "17"),
    ("-4", "-4"),
    ("The answer is $0.75$.", "\\frac{3}{4}"),
    ("\\boxed{1 + x^2}", "x^2+1"),
    ("So \\boxed{\\sqrt{8}}.", "Simplifying, we get $\\boxed{2\\sqrt{2}}$."),
    ("#### yes", "yes"),
    ("**yes**", "yes"),
    ("#### 2**10", "1024"),
    ("x^2+3x", "x**2 + 3*x"),
    ("\\frac{1}{x^2}", "x ** -2"),
    ("**Answer:**18", "18"),
    ("答案是**18**。", "18"),
    ("So $**18**.", "18"),
    ("1e3", "1000"),
    ("1 000", "1000"),
    ("٣", "3"),
    ("0.333333", "1/3"),
    ("0.3", "0.30000000000000004"),
    ("\\boxed{2 \\times 10^{-7}}", "0.0000002"),
]
WRONG = [
    ("#### -3", "#### 3"),
    ("#### 9", WORKED),
    ("#### 180", WORKED),
    ("18 is too many.\n#### 17", WORKED),
    ("<think>#### 18</think>I do not know.", WORKED),
    ("<think>#### 7 or not", "<think>go</think>#### 7"),
    ("\\boxed{\\frac{1}{3}}", "\\boxed{\\frac{1}{2}}"),
    ("2", "2\\sqrt{2}"),
    ("", "0"),
    ("no", "yes"),
    ("The answer is 2**3.", "23"),
    ("0.0000001", "0.0000002"),
    ("0", "0.0000002"),
    ("0.33", "1/3"),
]


def scores(cases):
    questions = [Question(0, 0, "", reference) for _, reference in cases]
    (rows,), _ = Scoring(questions, Path()).rows("math", Measure(kind="math"), [[answer for answer, _ in cases]])
    return dict(zip(cases, rows, strict=True))


def test_the_final_answer_is_compared_however_either_is_dressed():
    assert scores(RIGHT + WRONG) == dict.fromkeys(RIGHT, 1) | dict.fromkeys(WRONG, 0)


def test_an_answer_that_could_be_computed_for_ever_is_wrong_and_the_next_is_scored(monkeypatch):
    from sweeper.metrics import mathematics

    monkeypatch.setattr(mathematics, "CPU_SECONDS", 1.5)
    try:
        assert mathematics.same_answer(["\\boxed{5^{5^{5^{5^5}}}}", "\\boxed{2^3}"], ["8", "8"]) == [0, 1]
    finally:
        mathematics._grader().shutdown()
        mathematics._grader.cache_clear()
