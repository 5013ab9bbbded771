"""The process in which a user's scorer runs: `python -m ... FOLDER`. See `scorers.py`."""

import asyncio
import faulthandler
import importlib
import inspect
import json
import math
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from sweeper.errors import suggest
from sweeper.metrics.import_watch import ImportWatch
from sweeper.protocol.folders import Folder, entry, write_atomically

TRACE_SIGNAL = signal.SIGUSR2  # makes the process write down where it is, and die


class CallFolder(Folder):
    """The temporary files of one call."""

    request: Path = entry("request")
    result: Path = entry("result")
    trace: Path = entry("trace")  # why there is no result
    output: Path = entry("output")
    progress: Path = entry("progress")  # grows by a byte as the import and each run of answers begin
    imports: Path = entry("imports")
    exit_status: Path = entry("exit-status")
    notice: Path = entry("notice")


@dataclass(frozen=True)
class CallRequest:
    """What one call is to score."""

    scorer: str  # as `file.py:function` or `module:function`
    workdir: str
    runs: list[list[str]]  # Each run has one evaluation's answers, to the first so many questions.
    questions: list[dict[str, Any]]  # as `Question.to_json` gives them
    started: float  # by the clock


class UnusableScorer(Exception):
    """The scorer is not there, or does not take or return what it should. The message continues "The scorer ..."."""


def _load(request: CallRequest, import_log: Path) -> tuple[Callable[..., Any], str]:
    """Returns the scorer's function, and a digest of its code. What it imports later on is noted in `import_log`."""
    where, _, name = request.scorer.rpartition(":")
    if where.endswith(".py"):
        path = Path(where).expanduser().absolute()
        if not path.is_file():
            raise UnusableScorer(f"was not found: {path} does not exist.")
        sys.path.insert(0, str(path.parent))
        watch = ImportWatch(import_log, request.started, path.parent)
        module = _import_file(path)
    else:
        sys.path.insert(0, str(Path.cwd()))
        watch = ImportWatch(import_log, request.started, Path.cwd())
        module = importlib.import_module(where)
    function = getattr(module, name, None)
    if not callable(function):
        functions = [other for other, value in vars(module).items() if inspect.isfunction(value)]
        raise UnusableScorer(f"was not found: {where} has no function {name}. {suggest(name, functions)}")
    return function, watch.begin_calls(module)


def _import_file(path: Path) -> ModuleType:
    """Imports a file by its path, since a module of its name, such as `math` or `code`, may already be imported."""
    name = path.stem
    if name in sys.modules:
        name += "_scorer"
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    module = module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _offered_arguments(questions: list[dict[str, Any]], answers: list[str]) -> dict[str, list[Any]]:
    """Returns all that a scorer may take: the eval rows' columns and the three texts, each with a value per answer."""
    answered = questions[: len(answers)]
    column_names: dict[str, None] = {}  # a set that keeps its order
    for question in questions:
        column_names.update(dict.fromkeys(question["columns"]))
    offered = {}
    for name in column_names:
        offered[name] = [question["columns"].get(name) for question in answered]
    offered["prompts"] = [question["prompt"] for question in answered]
    offered["completions"] = answers
    offered["references"] = [question["reference"] for question in answered]
    return offered


def _arguments_for(function: Callable[..., Any], offered: dict[str, list[Any]]) -> dict[str, Any]:
    """Returns a copy of those arguments that the function takes, which it is free to change."""
    named = set()
    takes_all = False
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD:
            takes_all = True
        elif parameter.kind != parameter.VAR_POSITIONAL:
            if name not in offered and parameter.default is parameter.empty:
                raise UnusableScorer(
                    f"takes {name}, which is not a column of the eval rows. It can take: {', '.join(offered)}."
                )
            named.add(name)
    taken = {name: values for name, values in offered.items() if takes_all or name in named}
    return dict(json.loads(json.dumps(taken)))


def _checked_scores(returned: Any, count: int) -> list[float]:
    """Returns what the scorer returned as a list of `count` finite numbers, or raises."""
    values = returned
    if hasattr(returned, "tolist"):  # an array or a tensor
        values = returned.tolist()
    if isinstance(values, str | bytes | dict | set) or not hasattr(values, "__iter__"):
        raise UnusableScorer(
            f"returned {repr(returned)[:80]}, not a list with a number for each of the {count} answers."
        )
    values = list(values)
    if len(values) != count:
        raise UnusableScorer(f"returned {len(values)} values for {count} answers.")
    for index, value in enumerate(values):
        if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
            raise UnusableScorer(f"returned {repr(value)[:80]} for the answer at index {index}, not a finite number.")
    return [float(value) for value in values]


def _score(folder: CallFolder) -> dict[str, Any]:
    """Calls the scorer on each run of answers, and returns the content of the result's file."""
    request = CallRequest(**json.loads(folder.request.read_text()))
    if Path(request.workdir).is_dir():
        os.chdir(request.workdir)
    _restart_time_limit(folder)
    function, source = _load(request, folder.imports)
    scores = []
    for answers in request.runs:
        _restart_time_limit(folder)
        arguments = _arguments_for(function, _offered_arguments(request.questions, answers))
        returned = function(**arguments)
        if inspect.iscoroutine(returned):
            returned = asyncio.run(returned)
        scores.append(_checked_scores(returned, len(answers)))
    return {"scores": scores, "source": source}


def _restart_time_limit(folder: CallFolder) -> None:
    with folder.progress.open("ab") as progress:
        progress.write(b".")


def _users_traceback(error: BaseException) -> str:
    """Formats a traceback without the frames of this file and of the import machinery."""
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if frame.filename != __file__ and "<frozen" not in frame.filename]
    return "".join(shown.format())


def main(folder: CallFolder, trace: IO[str]) -> None:
    """Writes the result, or writes to `trace` why there is none, and exits."""
    os.setpgid(0, 0)  # a scorer that signals its own group must not hit the supervisor
    sys.dont_write_bytecode = True  # it would hide an edit that was made within the second, and kept the length
    faulthandler.enable(trace)
    faulthandler.register(TRACE_SIGNAL, trace, chain=True)  # this works even while C code holds the interpreter
    try:
        write_atomically(folder.result, json.dumps(_score(folder)))
    except UnusableScorer as error:
        trace.write(str(error))
    except BaseException as error:
        trace.write(f"raised {type(error).__name__}:\n{_users_traceback(error)}")
    trace.flush()
    os._exit(0)  # a thread that it left behind would keep the process


if __name__ == "__main__":
    call_folder = CallFolder(Path(sys.argv[1]))
    main(call_folder, call_folder.trace.open("w", encoding="utf-8", errors="replace"))
