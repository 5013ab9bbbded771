"""What a user's function is given, and what it must return: a scorer, or a reward function as GRPOTrainer calls it."""

import inspect
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

Questions = list[dict[str, Any]]  # as `Question.to_json` gives them
_NOT_FOR_REWARDS = ("prompt", "completion", "completion_ids")  # GRPOTrainer passes no column of these names
_SHOWN = 80  # characters of a value


class UnusableScorer(Exception):
    """The scorer is not there, or does not take or return what it should. The message continues "The scorer ..."."""


@dataclass(frozen=True)
class Signature:
    """Knows how to call one function."""

    function: Callable[..., Any]
    is_reward: bool
    columns: list[str]  # of all the rows. A row that lacks one has None there
    trainer_state: dict[str, float]

    @property
    def takes_references(self) -> bool:
        """Tells whether the function is given `references`, and so must see an answer once for each of them."""
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        return not self.is_reward and (takes_all or "references" in parameters)

    def arguments(self, questions: Questions, answers: list[Any]) -> dict[str, Any]:
        """Returns a copy of those arguments that the function takes, which it is free to change."""
        offered = json.loads(json.dumps(self._for_each_answer(questions, answers)))
        if self.is_reward:
            offered["trainer_state"] = SimpleNamespace(**self.trainer_state)
            offered["log_extra"] = _log_nothing
            offered["log_metric"] = _log_nothing
        return self._taken(offered)

    def _for_each_answer(self, questions: Questions, answers: list[Any]) -> dict[str, list[Any]]:
        offered = {}
        for name in self.columns:
            if not (self.is_reward and name in _NOT_FOR_REWARDS):
                offered[name] = [question["columns"].get(name) for question in questions]
        if self.is_reward:
            offered["prompts"] = [question["given"] for question in questions]
            offered["completions"] = [completion["given"] for completion in answers]
            offered["completion_ids"] = [completion["ids"] for completion in answers]
        else:
            offered["prompts"] = [question["prompt"] for question in questions]
            offered["completions"] = answers
            offered["references"] = [question["reference"] for question in questions]
        return offered

    def _taken(self, offered: dict[str, Any]) -> dict[str, Any]:
        named = set()
        takes_all = False
        for name, parameter in inspect.signature(self.function).parameters.items():
            if parameter.kind == parameter.VAR_KEYWORD:
                takes_all = True
            elif parameter.kind != parameter.VAR_POSITIONAL:
                if name not in offered and parameter.default is parameter.empty:
                    raise UnusableScorer(
                        f"takes {name}, which is not a column of the eval rows. It can take: {', '.join(offered)}."
                    )
                named.add(name)
        return {name: values for name, values in offered.items() if takes_all or name in named}

    def checked_scores(self, returned: Any, questions: Questions) -> list[float | None]:
        """Returns what the function returned as a finite number for each answer. A reward function may give None."""
        values = _as_list(returned, len(questions))
        for index, value in enumerate(values):
            if value is None and self.is_reward:
                continue
            if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
                place = questions[index].get("place")
                answer = f"an answer to {place}" if place else f"the answer at index {index}"
                raise UnusableScorer(f"returned {repr(value)[:_SHOWN]} for {answer}, not a finite number.")
        return [None if value is None else float(value) for value in values]


def _as_list(returned: Any, count: int) -> list[Any]:
    values = returned
    if hasattr(returned, "tolist"):  # an array or a tensor
        values = returned.tolist()
    if isinstance(values, str | bytes | dict | set) or not hasattr(values, "__iter__"):
        shown = repr(returned)[:_SHOWN]
        raise UnusableScorer(f"returned {shown}, not a list with a number for each of the {count} answers.")
    values = list(values)
    if len(values) != count:
        raise UnusableScorer(f"returned {len(values)} values for {count} answers.")
    return list(values)


def _log_nothing(name: str, value: Any) -> None:
    """Stands for GRPOTrainer's `log_extra` and `log_metric`."""
