"""The process in which a user's scorer runs: `python -m ... REQUEST RESULT TRACE`. See `scorers.py`."""

import ast
import asyncio
import faulthandler
import hashlib
import importlib
import inspect
import json
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import IO, Any

from sweeper.errors import suggest

_TEXTS = ("prompts", "completions", "references")


class Misfit(Exception):
    """The scorer is not there, or does not take or return what it should."""


def load(scorer: str) -> tuple[Callable[..., Any], str]:
    """The function, and a digest of its code."""
    where, _, name = scorer.rpartition(":")
    if where.endswith(".py"):
        path = Path(where).expanduser().absolute()
        if not path.is_file():
            raise Misfit(f"was not found: {path} does not exist.")
        sys.path.insert(0, str(path.parent))
        # By its path: a module of that name, such as `math` or `code`, may already be imported.
        found = spec_from_file_location(f"{path.stem}_scorer" if path.stem in sys.modules else path.stem, path)
        assert found and found.loader
        module = sys.modules[found.name] = module_from_spec(found)
        found.loader.exec_module(module)
    else:
        sys.path.insert(0, str(Path.cwd()))
        module = importlib.import_module(where)
    if not callable(function := getattr(module, name, None)):
        functions = (each for each, value in vars(module).items() if inspect.isfunction(value))
        raise Misfit(f"was not found: {where} has no function {name}. {suggest(name, functions)}")
    return function, _source_digest(module, Path(sys.path[0]))


def _source_digest(module: Any, folder: Path) -> str:
    """Of the module, and the user's own that it imported. Comments and layout do not count."""
    files = {
        Path(file) for each in list(sys.modules.values()) if (file := inspect.getattr_static(each, "__file__", None))
    }
    libraries = [Path(sys.prefix, "lib"), Path(sys.base_prefix, "lib"), Path(__file__).parents[1]]
    own = {file for file in files if file.is_relative_to(folder) and not any(map(file.is_relative_to, libraries))}
    own = {file for file in own if "site-packages" not in file.parts} | {Path(module.__file__ or "")}
    texts = sorted(ast.unparse(ast.parse(file.read_bytes())) for file in own if file.suffix == ".py")
    return hashlib.sha256(repr(texts).encode()).hexdigest()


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


def score(request: dict[str, Any], trace: IO[str]) -> dict[str, Any]:
    faulthandler.dump_traceback_later(request["seconds"], exit=True, file=trace)  # even if C code holds the interpreter
    if Path(request["workdir"]).is_dir():
        os.chdir(request["workdir"])
    function, source = load(request["scorer"])
    scores = []
    for answers in request["runs"]:
        faulthandler.dump_traceback_later(request["seconds"], exit=True, file=trace)
        returned = function(**arguments_for(function, request["questions"], answers))
        scores.append(checked(asyncio.run(returned) if inspect.iscoroutine(returned) else returned, len(answers)))
    return {"scores": scores, "source": source}


def _exit_with_caller(pipe: int) -> None:
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


def main(request: Path, result: Path, trace: IO[str]) -> None:
    threading.Thread(target=_exit_with_caller, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.dont_write_bytecode = True  # it would hide an edit that was made within the second, and kept the length
    faulthandler.enable(trace)
    try:
        result.with_suffix(".partial").write_text(json.dumps(score(json.loads(request.read_text()), trace)))
        result.with_suffix(".partial").rename(result)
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
    main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]).open("w", encoding="utf-8", errors="replace"))  # noqa: SIM115
