"""Whatever a scorer imports, and whenever, scores from before and after an edit of it are never ranked together."""

import shutil
import textwrap
from pathlib import Path

import pytest

import sweeper
from sweeper.metrics.scoring import Scoring
from sweeper.spec.settings import Measure
from tests.metrics.test_scorers import QUESTIONS, call
from tests.support import releases
from tests.support.commands import cli, cli_json

WAYS = {
    "statement": "from helper import N",
    "through another module": "import middle; N = middle.number()",
    "computed name": "import importlib; N = importlib.import_module('hel' + 'per').N",
    "by path": "import runpy; N = runpy.run_path('helper.py')['N']",
    "forgotten again": "import sys; from helper import N; del sys.modules['helper']",
    "in a forked worker": "import middle, multiprocessing as m; N = m.get_context('fork').Pool(1).apply(middle.number)",
}
SOMETIMES = """
def check(completions):
    if "rare" not in completions:
        return [0, 0]
    try:
        from helper import N
    except ImportError:
        N = 0
    return [N, N]
"""


def fingerprint_after(answer, workdir="."):
    scoring = Scoring(QUESTIONS, Path(workdir).absolute(), study_folder=Path(workdir, "study").absolute())
    return scoring.rows("mine", Measure(scorer="checks.py:check"), [[answer, answer]])[1]


@pytest.mark.parametrize("way", WAYS)
def test_the_fingerprint_follows_a_module_that_is_imported_in_the_function(way):
    Path("middle.py").write_text("def number():\n    import helper\n    return helper.N")
    source = f"def check():\n    {WAYS[way]}\n    return [N, N]"
    Path("helper.py").write_text("N = 1")
    first = call(source)[1]
    Path("helper.py").write_text("N = 2")
    rows, second = call(source)
    assert rows == [2, 2] and second != first
    Path("helper.py").write_text("N  =  1  # as it was")
    Path("unused.py").write_text("N = 3")
    assert call(source)[1] == first


def test_the_fingerprint_follows_a_module_in_a_folder_that_the_scorer_puts_on_the_path(monkeypatch):
    for folder in ("project", "common"):
        Path(folder).mkdir()
    monkeypatch.chdir("project")
    source = """
    import os, sys
    sys.path.append(os.path.abspath("../common"))
    from helper import N
    def check(): return [N, N]
    """
    Path("../common/helper.py").write_text("N = 1")
    first = call(source)[1]
    Path("../common/helper.py").write_text("N = 2")
    assert call(source)[1] != first


@pytest.mark.parametrize("indent", ["", "    "])
def test_an_edit_during_a_call_is_not_taken_for_the_code_that_gave_the_scores(indent):
    steps = "from helper import N\nopen('helper.py', 'w').write('N = 2')\n"
    source = f"def check():\n{textwrap.indent(steps, indent)}    return [N, N]"
    if not indent:
        source = f"{steps}def check(): return [N, N]"
    Path("helper.py").write_text("N = 1")
    before = call(source)
    after = call(source)
    assert (before[0], after[0]) == ([1, 1], [2, 2]) and before[1] != after[1]


def test_a_module_that_few_answers_need_counts_once_it_is_edited_and_not_when_it_is_found():
    Path("checks.py").write_text(SOMETIMES)
    Path("helper.py").write_text("N = 1")
    first = fingerprint_after("common")
    assert fingerprint_after("rare") == fingerprint_after("common") == first
    shutil.copytree(".", "copy", ignore=shutil.ignore_patterns("copy"))
    Path("helper.py").write_text("N = 2")
    assert fingerprint_after("common") == fingerprint_after("rare") != first
    assert fingerprint_after("common", "copy") == first
    Path("copy/helper.py").unlink()
    assert fingerprint_after("common", "copy") != first


def test_an_optional_module_that_is_written_later_is_a_change():
    Path("checks.py").write_text(SOMETIMES)
    first = fingerprint_after("rare")
    Path("helper.py").write_text("N = 1")
    assert fingerprint_after("rare") == fingerprint_after("common") != first


@pytest.mark.parametrize(
    "writing",
    ["open('solution.py', 'w').write(code)", "subprocess.run(['tee', 'solution.py'], input=code, text=True)"],
)
def test_an_answer_that_the_scorer_writes_and_imports_is_no_part_of_it(writing):
    source = f"""
    import subprocess
    def check(completions):
        code = "N = " + completions[0]
        {writing}
        from solution import N
        return [N, N]
    """
    Path("checks.py").write_text(textwrap.dedent(source))
    assert fingerprint_after("1") == fingerprint_after("2") == fingerprint_after("3")


def test_an_edit_of_a_module_that_the_try_on_references_never_imports_rescores_the_study():
    def rescored():
        done = cli_json("score", "finished", "--set", "metrics.mine={scorer: 'checks.py:check'}")
        return done["metrics"]["mine"]["evaluations"], {trial["metrics"]["mine"] for trial in done["trials"]}

    releases.unpack("format-1b")
    source = """
    def check(completions, references):
        if completions == references:
            return [0] * len(completions)
        from helper import N
        return [N] * len(completions)
    """
    Path("checks.py").write_text(textwrap.dedent(source))
    Path("helper.py").write_text("N = 1")
    assert [rescored(), rescored()] == [(3, {1}), (0, {1})]
    Path("helper.py").write_text("N = 2")
    assert [rescored(), rescored()] == [(3, {2}), (0, {2})]
    assert Path("sweeps/finished/scorer-imports").exists()
    cli("delete", "finished", "--yes")
    assert not Path("sweeps/finished").exists()


def test_an_edit_between_the_try_and_the_rescoring_replaces_no_score():
    releases.unpack("format-1b")
    edited = "def check(completions): return [2] * len(completions)"
    Path("checks.py").write_text(
        f"def check(completions):\n    open('checks.py', 'w').write({edited!r})\n    return [1] * len(completions)"
    )
    with pytest.raises(sweeper.RunError, match="changed while the stored answers were being scored"):
        sweeper.score("finished", overrides=["metrics.mine={scorer: 'checks.py:check'}"], quiet=True)
    assert not any("mine" in trial.metrics for trial in sweeper.open_study("finished").trials())
