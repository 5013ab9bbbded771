"""The process in which a scorer or a reward runs: `python -m ... FOLDER`. See `scorers.py`."""

import asyncio
import faulthandler
import importlib
import inspect
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from sweeper.errors import suggest
from sweeper.metrics import several
from sweeper.metrics.import_watch import ImportWatch
from sweeper.metrics.scorer_calls import Questions, Signature, UnusableScorer
from sweeper.protocol.examples import Question
from sweeper.protocol.folders import Folder, entry, write_atomically

TRACE_SIGNAL = signal.SIGUSR2  # makes the process write down where it is, and die


class CallFolder(Folder):
    """The temporary files of one process."""

    request: Path = entry("request")
    result: Path = entry("result")
    trace: Path = entry("trace")  # why there is no result
    culprit: Path = entry("culprit")  # the row and the answer that the function raised on, if that is known
    bell: Path = entry("bell")  # a named pipe: each byte tells a process that stays of a new request
    output: Path = entry("output")
    progress: Path = entry("progress")  # grows by a byte as the import and each run of answers begin
    imports: Path = entry("imports")
    exit_status: Path = entry("exit-status")
    notice: Path = entry("notice")


@dataclass(frozen=True, kw_only=True)
class CallRequest:
    """What one call is to score."""

    function: str | None  # the user's, as `file.py:function` or `module:function`
    is_reward: bool
    is_minimised: bool
    kind: str | None  # these two are a built-in metric's
    extract: str | None
    workdir: str
    timeout: float
    runs: list[list[Any]]  # Each run has one evaluation's answers, to the first so many questions.
    questions: Questions
    columns: list[str]
    trainer_state: dict[str, float]
    started: float  # by the clock
    stays: bool  # whether the process then waits for another request

    @classmethod
    def read(cls, folder: CallFolder) -> "CallRequest":
        return cls(**json.loads(folder.request.read_text()))


def _load(request: CallRequest, import_log: Path) -> tuple[Callable[..., Any], str]:
    """Returns the scorer's function, and a digest of its code. What it imports later on is noted in `import_log`."""
    where, _, name = str(request.function).rpartition(":")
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


class _Scorer:
    """Holds one metric's function for as long as the process lives."""

    def __init__(self, folder: CallFolder, request: CallRequest) -> None:
        self.folder = folder
        self.runner = asyncio.Runner()  # one loop for all calls, since an API's client is bound to it
        self.function: Callable[..., Any] | None = None
        self.source = ""
        if request.function:
            self.function, self.source = _load(request, folder.imports)

    def score(self, request: CallRequest, answers: list[Any]) -> list[Any]:
        _restart_time_limit(self.folder)
        questions = request.questions[: len(answers)]
        references = [Question.from_json(question).references for question in questions]
        if self.function is None:
            from sweeper.metrics import built_in  # a user's function need not wait for its imports

            return built_in.rows_of(str(request.kind), request.extract, answers, references)
        signature = Signature(self.function, request.is_reward, request.columns, request.trainer_state)
        if not signature.takes_references:
            return self._called(signature, questions, answers, request.timeout)
        counts = list(map(len, references))
        asked = [
            question | {"reference": text}
            for question, texts in zip(questions, references, strict=True)
            for text in texts
        ]
        scores = self._called(signature, asked, several.repeated(answers, counts), request.timeout)
        return several.best_of_each(scores, counts, min if request.is_minimised else max)

    def _called(self, signature: Signature, questions: Questions, answers: list[Any], timeout: float) -> list[Any]:
        arguments = signature.arguments(questions, answers)
        if not answers:  # only the arguments' names were to be checked
            return []
        began = time.monotonic()
        try:
            returned = self._returned(signature, arguments)
        except Exception as error:
            if "place" in questions[0]:
                self._note_culprit(signature, zip(questions, answers, strict=True), error, began + timeout / 2)
            raise
        return signature.checked_scores(returned, questions)

    def _returned(self, signature: Signature, arguments: dict[str, Any]) -> Any:
        returned = signature.function(**arguments)
        if inspect.iscoroutine(returned):
            return self.runner.run(returned)
        return returned

    def _note_culprit(
        self, signature: Signature, answered: Iterable[tuple[Any, Any]], error: Exception, deadline: float
    ) -> None:
        """Tries the answers one at a time, and writes down the first that gives the same error."""
        for question, answer in answered:
            if time.monotonic() > deadline:
                return
            try:
                self._returned(signature, signature.arguments([question], [answer]))
            except Exception as again:
                if repr(again) == repr(error):
                    shown = answer["given"] if signature.is_reward else answer
                    self.folder.culprit.write_text(json.dumps([question["place"], repr(shown)]))
                    return


def _serve(folder: CallFolder) -> None:
    """Answers the first request, and for as long as they ask for that, the later ones."""
    request = CallRequest.read(folder)
    if Path(request.workdir).is_dir():
        os.chdir(request.workdir)
    _restart_time_limit(folder)
    scorer = _Scorer(folder, request)
    while True:
        scores = [scorer.score(request, answers) for answers in request.runs]
        write_atomically(folder.result, json.dumps({"scores": scores, "source": scorer.source}))
        if not request.stays:
            return
        with folder.bell.open("rb", buffering=0) as bell:
            bell.read(1)
        request = CallRequest.read(folder)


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
        _serve(folder)
    except UnusableScorer as error:
        trace.write(str(error))
    except BaseException as error:
        trace.write(f"raised {type(error).__name__}:\n{_users_traceback(error)}")
    trace.flush()
    os._exit(0)  # a thread that it left behind would keep the process


if __name__ == "__main__":
    call_folder = CallFolder(Path(sys.argv[1]))
    main(call_folder, call_folder.trace.open("w", encoding="utf-8", errors="replace"))
