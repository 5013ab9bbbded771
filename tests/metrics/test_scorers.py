"""Users' own functions, and all that can be wrong with them."""

import textwrap
from pathlib import Path

import psutil
import pytest

from sweeper.errors import ScorerFailed
from sweeper.metrics.scoring import Scoring
from sweeper.protocol.examples import Question
from sweeper.spec.settings import Measure
from tests.support.commands import wait_for

QUESTIONS = [Question(0, 0, "One?", "1", {"level": 2, "prompts": "theirs"}), Question(1, 1, "Two?", "2", {"tag": "x"})]


def call(source, scorer="checks.py:check", **options):
    Path("checks.py").write_text(textwrap.dedent(source))
    (rows,), fingerprint = Scoring(QUESTIONS, Path.cwd()).rows("mine", Measure(scorer=scorer, **options), [["1", "3"]])
    return rows, fingerprint


@pytest.mark.parametrize(
    "source",
    [
        "def check(completions, references): return [a == b for a, b in zip(completions, references)]",
        "def check(*, level, unknown=None): return (n / 2 if n else 0 for n in level)",
        "import numpy\nasync def check(prompts, **rest): return numpy.array([p == 'One?' for p in prompts])",
        """
        def check(**given):
            texts = dict(prompts=["One?", "Two?"], completions=["1", "3"], references=["1", "2"])
            assert given == dict(texts, level=[2, None], tag=[None, "x"])
            return 1, 0
        """,
    ],
)
@pytest.mark.parametrize("scorer", ["checks.py:check", "checks:check"])
def test_a_scorer_gets_what_it_takes_by_keyword(source, scorer):
    assert call(source, scorer)[0] == [1.0, 0.0]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("return [{}['typo']]", r"(?s)metrics.mine raised KeyError.*checks.py\", line 3, in check.*'typo'"),
        ("return [1]", "returned 1 values for 2 answers"),
        ("return 0.5", "returned 0.5, not a list"),
        ("return [1, float('nan')]", "returned nan for the answer at index 1"),
        ("return [None, 1]", "returned None for the answer at index 0"),
        ("return ['1', '0']", "returned '1' for"),
        ("sys.exit(0)", "raised SystemExit"),
        ("os._exit(0)", "exited with code 0"),
        ("os.abort()", r"(?s)died of SIGABRT.*line 3 in check"),
        ("return [", "raised SyntaxError"),
        ("re.match('(a+)+$', 'a' * 99 + 'b')", r"(?s)ran past its timeout \(1s\).*checks.py\", line 3 in check"),
    ],
)
def test_a_faulty_scorer_is_named_with_its_own_traceback(body, said):
    with pytest.raises(ScorerFailed, match=said) as error:
        call(f"import os, re, sys\ndef check(**given):\n    {body}", timeout=1 if "re.match" in body else 60)
    assert "scorer_process" not in str(error.value) or "abort" in body


def test_a_scorer_that_is_not_there_or_wants_an_unknown_column_is_told_what_there_is():
    for scorer, said in [("other.py:check", "does not exist"), ("checks.py:chek", "Did you mean check")]:
        with pytest.raises(ScorerFailed, match=said):
            call("def check(): pass", scorer)
    with pytest.raises(ScorerFailed, match=r"takes levl, which is not a column.*level, prompts, tag"):
        call("def check(levl): pass")


def test_a_scorer_leaves_no_process_behind_and_no_secret_in_the_log(monkeypatch, capsys):
    monkeypatch.setenv("JUDGE_API_KEY", "a-long-secret")
    monkeypatch.setenv("RANK", "0")
    source = """
    import os, subprocess
    def check():
        open("pid", "w").write(str(subprocess.Popen(["sleep", "300"]).pid))
        print("rank", os.environ.get("RANK"), os.environ["JUDGE_API_KEY"])
        raise OSError(os.environ["JUDGE_API_KEY"])
    """
    with pytest.raises(ScorerFailed, match=r"OSError: \*\*\*"):
        call(source)
    assert capsys.readouterr().err == "rank None ***\n"
    pid = int(Path("pid").read_text())
    wait_for(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie", 10)


def test_the_fingerprint_follows_the_code_and_its_own_imports_but_not_comments():
    source = "from helper import N\ndef check(): return [N, N]"
    Path("helper.py").write_text("N = 1")
    first = call(source)[1]
    assert call(f"# A comment.\n{source}\n")[1] == first != call(source.replace("[N, ", "[0, "))[1]
    Path("helper.py").write_text("N = 2")
    rows, fingerprint = call(source)
    assert rows == [2, 2] and fingerprint != first
