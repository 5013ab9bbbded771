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
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import IO, Any

from sweeper.errors import suggest
from sweeper.metrics.import_watch import ImportWatch
from sweeper.protocol.folders import Folder, entry, write_atomically

TRACE_SIGNAL = signal.SIGUSR2  # makes the process write down where it is, and die

_TEXTS = ("prompts", "completions", "references")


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


class Misfit(Exception):
    """The scorer is not there, or does not take or return what it should."""


def load(scorer: str, log: Path, started: float) -> tuple[Callable[..., Any], str]:
    """The function, and a digest of its code. What it imports later on is noted in `log`."""
    where, _, name = scorer.rpartition(":")
    if where.endswith(".py"):
        path = Path(where).expanduser().absolute()
        if not path.is_file():
            raise Misfit(f"was not found: {path} does not exist.")
        sys.path.insert(0, str(path.parent))
        watch = ImportWatch(log, started, path.parent)
        # By its path: a module of that name, such as `math` or `code`, may already be imported.
        found = spec_from_file_location(f"{path.stem}_scorer" if path.stem in sys.modules else path.stem, path)
        assert found and found.loader
        module = sys.modules[found.name] = module_from_spec(found)
        found.loader.exec_module(module)
    else:
        sys.path.insert(0, str(Path.cwd()))
        watch = ImportWatch(log, started, Path.cwd())
        module = importlib.import_module(where)
    if not callable(function := getattr(module, name, None)):
        functions = (each for each, value in vars(module).items() if inspect.isfunction(value))
        raise Misfit(f"was not found: {where} has no function {name}. {suggest(name, functions)}")
    return function, watch.begin_calls(module)


def arguments_for(function: Callable[..., Any], questions: list[dict[str, Any]], answers: list[str]) -> dict[str, Any]:
    """Only those that it takes."""
    asked = questions[: len(answers)]
    names = dict.fromkeys(name for question in questions for name in question["columns"])
    known = {name: [question["columns"].get(name) for question in asked] for name in names}
    texts = [each["prompt"] for each in asked], answers, [each["reference"] for each in asked]
    known |= dict(zip(_TEXTS, texts, strict=True))
    parameters = inspect.signature(function).parameters.values()
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    for name, each in named.items():
        if name not in known and each.default is each.empty:
            raise Misfit(f"takes {name}, which is not a column of the eval rows. It can take: {', '.join(known)}.")
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
    return dict(json.loads(json.dumps({name: known[name] for name in known if takes_all or name in named})))  # a copy


def checked(returned: Any, count: int) -> list[float]:
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if isinstance(values, str | bytes | dict | set) or not hasattr(values, "__iter__"):
        raise Misfit(f"returned {repr(returned)[:80]}, not a list with a number for each of the {count} answers.")
    if len(values := list(values)) != count:
        raise Misfit(f"returned {len(values)} values for {count} answers.")
    for index, value in enumerate(values):
        if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
            raise Misfit(f"returned {repr(value)[:80]} for the answer at index {index}, not a finite number.")
    return list(map(float, values))


def score(folder: CallFolder) -> dict[str, Any]:
    request = json.loads(folder.request.read_text())
    if Path(request["workdir"]).is_dir():
        os.chdir(request["workdir"])
    _restart_time_limit(folder)
    function, source = load(request["scorer"], folder.imports, request["started"])
    scores = []
    for answers in request["runs"]:
        _restart_time_limit(folder)
        returned = function(**arguments_for(function, request["questions"], answers))
        scores.append(checked(asyncio.run(returned) if inspect.iscoroutine(returned) else returned, len(answers)))
    return {"scores": scores, "source": source}


def _restart_time_limit(folder: CallFolder) -> None:
    with folder.progress.open("ab") as progress:
        progress.write(b".")


def main(folder: CallFolder, trace: IO[str]) -> None:
    os.setpgid(0, 0)  # a scorer that signals its own group must not hit the supervisor
    sys.dont_write_bytecode = True  # it would hide an edit that was made within the second, and kept the length
    faulthandler.enable(trace)
    faulthandler.register(TRACE_SIGNAL, trace, chain=True)  # this works even while C code holds the interpreter
    try:
        write_atomically(folder.result, json.dumps(score(folder)))
    except Misfit as error:
        trace.write(str(error))
    except BaseException as error:
        shown = traceback.TracebackException.from_exception(error)
        shown.stack[:] = [
            frame for frame in shown.stack if frame.filename != __file__ and "<frozen" not in frame.filename
        ]
        trace.write(f"raised {type(error).__name__}:\n{''.join(shown.format())}")
    trace.flush()
    os._exit(0)  # a thread that it left behind would keep the process


if __name__ == "__main__":
    call_folder = CallFolder(Path(sys.argv[1]))
    main(call_folder, call_folder.trace.open("w", encoding="utf-8", errors="replace"))
