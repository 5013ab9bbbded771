"""Refuses a search space that is written in W&B's style, with one message that shows it in ours."""

from dataclasses import dataclass, field, replace
from typing import Any

from sweeper.errors import InputError
from sweeper.spec.inline_yaml import inline_yaml
from sweeper.spec.loading import wandb_space
from sweeper.spec.loading.diagnostics import OTHER_NAMES
from sweeper.spec.loading.document import Document, Key
from sweeper.spec.loading.variants import SEARCHABLE
from sweeper.spec.loading.wandb_space import Parameter
from sweeper.spec.space import as_dimension

_RANGE_OPTIONS = {"log", "step", "integer"}  # ours, which people write beside min and max
_TELLING_KEYS = {"value", "values", "distribution", "min", "max"}
_SWEEP_KEYS = ("method", "metric", "run_cap", "early_terminate")


def refuse_wandb_style(document: Document) -> None:
    rewriter = _Rewriter(document)
    sections = [name for name in ("search", "parameters") if isinstance(document.get(name), dict)]
    search: dict[str, Any] = {}
    for section in sections:
        search |= rewriter.space(document.get(section), (section,))
    if "parameters" in sections:
        raise _error(document, ("parameters",), sections, search, rewriter.notes)
    if rewriter.translated:
        raise _error(document, rewriter.translated[0], sections, search, rewriter.notes)


def _error(document: Document, key: Key, sections: list[str], search: dict[str, Any], notes: list[str]) -> InputError:
    lines = _block("search", search)
    replaced = list(sections)
    if any(name in document.values for name in _SWEEP_KEYS):
        replaced += [name for name in (*_SWEEP_KEYS, "sweep") if name in document.values]
        lines += _block("sweep", _sweep_section(document))
    lines += [f"# {note}" for note in notes]
    if "${args" in str(document.get("command")):
        lines.append('# command takes no ${args}. Write an argument such as "--name={name}" for each name.')
    listed = " and ".join(filter(None, [", ".join(replaced[:-1]), replaced[-1]]))
    heading = f"this search space is written in W&B's style. In place of {listed}, write:"
    return document.error(key, "\n".join([heading, *lines]))


def _block(section: str, entries: dict[str, Any]) -> list[str]:
    return [f"{section}:", *(f"  {inline_yaml(name)}: {inline_yaml(value)}" for name, value in entries.items())]


def _sweep_section(document: Document) -> dict[str, Any]:
    """Returns `sweep` with what W&B's keys at the top of the spec say."""
    metric = document.get("metric")
    settings = {
        "metric": document.get("metric", "name") if isinstance(metric, dict) else metric,
        "direction": document.get("metric", "goal"),
        "sampler": wandb_space.SAMPLERS.get(str(document.get("method")), document.get("method")),
        "trials": document.get("run_cap"),
        "pruner": document.get("early_terminate", "type"),
    }
    section = {name: value for name, value in settings.items() if value is not None}
    if isinstance(document.get("sweep"), dict):
        section |= document.get("sweep")
    return section


def _is_wandb_style(written: Any) -> bool:
    if not isinstance(written, dict) or not written.keys() & _TELLING_KEYS:
        return False
    return written.keys() <= wandb_space.KEYS | _RANGE_OPTIONS


@dataclass
class _Rewriter:
    document: Document
    translated: list[Key] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_built_in(self) -> bool:
        return self.document.get("command") is None

    def space(self, written: dict[str, Any], key: Key) -> dict[str, Any]:
        """Returns a search space in our style. Its entries that already are stay as they are."""
        space = {}
        for parameter in wandb_space.parameters_in(written, self.document, key):
            if _is_wandb_style(parameter.written) or parameter.groups:
                name = self._our_name(parameter.name)
                space[name] = self._dimension(replace(parameter, name=name))
            else:
                space[parameter.name] = self._within(parameter)
        return space

    def _within(self, parameter: Parameter) -> Any:
        """Rewrites the spaces that an entry holds: the choices of a `one_of`, or the settings of a section."""
        written = parameter.written
        if not isinstance(written, dict):
            return as_dimension(written) if parameter.key[0] == "parameters" else written
        if isinstance(written.get("one_of"), dict):
            choices = dict(written["one_of"])
            for choice, space in choices.items():
                if isinstance(space, dict):
                    choices[choice] = self.space(space, (*parameter.key, "one_of", choice))
            return written | {"one_of": choices}
        if self.is_built_in and parameter.name in ("model", "data", "train"):
            return self.space(written, parameter.key)
        return written

    def _our_name(self, name: str) -> str:
        ours = OTHER_NAMES.get(name)
        if not self.is_built_in or ours is None or ours not in SEARCHABLE:
            return name
        self.notes.append(f"{name} is {ours} here.")
        if ours == "batch_size":
            self.notes.append("batch_size counts the examples in one optimiser step, over all devices.")
        return ours

    def _dimension(self, parameter: Parameter) -> Any:
        self.translated.append(parameter.key)
        written = parameter.written
        if not _is_wandb_style(written):
            return written
        if written.keys() & _RANGE_OPTIONS and written.keys() - _RANGE_OPTIONS == {"min", "max"}:
            return {OTHER_NAMES.get(name, name): value for name, value in written.items()}
        translation = wandb_space.translate(parameter)
        self.notes += [f"{parameter.name}: {note}" for note in (translation.remark, translation.difference) if note]
        dimension = translation.dimension
        if self.is_built_in and isinstance(dimension, dict) and dimension.get("integer") is False:
            del dimension["integer"]  # The setting takes only whole numbers.
        return dimension
