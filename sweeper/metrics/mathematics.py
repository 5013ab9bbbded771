"""`math`: whether an answer's final result equals its reference's, as mathematics. math-verify compares them."""

import functools
import logging
import math
import multiprocessing
import re
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import math_verify

from sweeper.metrics.reasoning import after_reasoning
from sweeper.metrics.text import exact_match

CPU_SECONDS = 5.0  # for one answer. One that takes longer, such as 9^{9^{9^9}}, is wrong
_MARKED = re.compile(r"(?<!#)####(?!#)(.*)")  # as in GSM8K. In Markdown it is a heading
_WORD = re.compile(
    r"""(?<![\\a-zA-Z{]) (?!(?:sin|cos|tan|log|ln|exp|sqrt|pi)\b)  # no LaTeX command, and no function
    (?: [^\W\d_]{3,} | [^\W\d_]{2} [:,]? \s+ [\w$] )              # two letters may be a product, as in "xy + 1"
    """,
    re.VERBOSE,
)
_DELIMITED = re.compile(r"\$.+\$|\\\(|\\\[|\\boxed", re.DOTALL)
_BOLD = re.compile(r"(?<![a-zA-Z\d)])\*\*(?=\S)(.+?)\*\*")  # Markdown's
_POWER = re.compile(r"(?<=[a-zA-Z\d)])(?:\*\*| \*\* )(?=[-\w(])")  # Python's
_NEGATIVE_EXPONENT = re.compile(r"\^(-\w+)")  # LaTeX would raise only the sign
_SPACED_NUMBER = re.compile(r"-?\d{1,3}([^\S\n]\d{3})+(\.\d*)?")  # in LaTeX it would be several numbers
_DECIMAL_PLACES = 6  # math-verify's default, so that 0.333333 is a third
_FEWEST_DIGITS = 4  # significant ones, since at six places all small numbers are 0

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limits are off


def same_answer(completions: list[str], references: list[str]) -> list[float]:
    return [_within_the_limit(answer, reference) for answer, reference in zip(completions, references, strict=True)]


@functools.cache
def _grader() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("fork"))


def _within_the_limit(answer: str, reference: str) -> float:
    """Compares in a process that the kernel ends. math-verify's own limits cannot interrupt a huge power."""
    began = time.monotonic()
    try:
        return _grader().submit(_compared_in_grader, answer, reference).result()
    except BrokenProcessPool:
        _grader.cache_clear()
        if time.monotonic() - began < 0.9 * CPU_SECONDS:  # something else ended it, which says nothing of the answer
            raise
        return 0.0


def _compared_in_grader(answer: str, reference: str) -> float:
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    answer = _in_known_notation(_final_part(answer))
    reference = _in_known_notation(_final_part(reference))
    if exact_match([answer], [reference])[0]:  # it knows "yes", 1e3 and every script's digits
        return 1.0
    expected = _parsed(reference)
    if not expected:
        return 0.0
    places = _decimal_places(expected[0])
    return float(math_verify.verify(expected, _parsed(answer), float_rounding=places, timeout_seconds=None))


def _decimal_places(expected: Any) -> int:
    """Returns to how many places a decimal must agree with this expression."""
    try:
        leading_zeros = -math.ceil(math.log10(abs(float(expected))))
    except (TypeError, ValueError, ArithmeticError):  # it is no real number, or it is 0 or infinite
        return _DECIMAL_PLACES
    return max(_DECIMAL_PLACES, leading_zeros + _FEWEST_DIGITS)


def _final_part(text: str) -> str:
    """Returns what follows GSM8K's last `####` on its line. If that is a heading, or a box follows, it returns all."""
    text = after_reasoning(text).strip()
    for marked in reversed(list(_MARKED.finditer(text))):
        rest = text[marked.end() :]
        is_heading = bool(rest and (_WORD.search(marked[1]) or not marked[1].strip()))
        if not is_heading and "\\boxed" not in rest:
            return marked[1].strip(" *")
    return text


@functools.lru_cache(maxsize=1024)  # a group's answers share their reference
def _parsed(text: str) -> list[Any]:
    """Returns what math-verify finds in prose, or the expression that the whole text is."""
    if text and not (_WORD.search(text) or _DELIMITED.search(text) or "\n" in text):
        bare = math_verify.parse(f"\\boxed{{{text.rstrip('.')}}}", fallback_mode="no_fallback", parsing_timeout=None)
        if bare:
            return list(bare)
    return list(math_verify.parse(text, parsing_timeout=None))


def _in_known_notation(text: str) -> str:
    """Rewrites what math-verify would misread. `**` may be bold or a power."""
    text = _BOLD.sub(r" \1 ", text)
    text = _POWER.sub("^", text).replace("**", "").strip()
    if _SPACED_NUMBER.fullmatch(text):
        return "".join(text.split())
    return _NEGATIVE_EXPONENT.sub(r"^(\1)", text)
