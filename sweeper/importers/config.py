"""Reads another tool's file key by key, and remembers which keys were read, so that the rest can be listed."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, overload

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from ruamel.yaml.nodes import Node, ScalarNode

from sweeper.errors import InputError
from sweeper.spec.loading.diagnostics import problem
from sweeper.spec.loading.document import Document, Key, Parser, dotted, read_text
from sweeper.spec.values import Number

NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, lt=1)]

_SWITCH_WORDS = {True: ("yes", "on", "true"), False: ("no", "off", "false")}


class _AsTyped(Parser):
    """Parses each value as text, since a revision may look like a number."""

    def __init__(self, name: str) -> None:
        super().__init__(name, numbered=True)
        self.switches: dict[Key, bool] = {}  # the values that YAML 1.1 takes for true or false

    def value(self, node: Node, key: Key) -> Any:
        if not isinstance(node, ScalarNode):
            return super().value(node, key)
        for switch, words in _SWITCH_WORDS.items():
            if node.style is None and node.value.lower() in words:
                self.switches[key] = switch
        # JSON escapes an emoji as two halves, which YAML leaves apart.
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {})


def _is_same(value: Any, other: Any) -> bool:
    if isinstance(value, str) and isinstance(other, bool):
        return value.lower() in _SWITCH_WORDS[other]
    return bool(value == other)


def is_here(path: Path | str) -> bool:
    """Returns whether a path exists, or a glob matches anything, on this machine."""
    return os.path.exists(path) or bool(glob.glob(str(path), recursive=True))  # noqa: PTH110, PTH207


@dataclass(frozen=True)
class Config:
    """A mapping in the file. An empty key counts as left out.

    Every method that returns a key's value marks the key as read. `has` and `first_written` only look.
    """

    document: Document
    values: dict[str, Any]
    texts: dict[str, Any]  # the same values, as they were typed
    switches: dict[Key, bool]  # the file's unquoted words that YAML 1.1 takes for true or false
    key: Key = ()  # where this mapping is in the file
    read_keys: set[Key] = field(default_factory=set)  # shared by all of the file's mappings

    @classmethod
    def read(cls, path: Path) -> "Config":
        text = read_text(path)
        parser = Parser(str(path), numbered=True)
        values = parser.parse(text, ())
        if not isinstance(values, dict):
            raise InputError(f"{path}:1: expected a mapping of names to values. Is this the right file?")
        as_typed = _AsTyped(str(path))
        texts = as_typed.parse(text, ())
        document = Document(str(path), path.absolute().parent, values, parser.origins)
        return cls(document, values, texts, as_typed.switches)

    def has(self, name: str) -> bool:
        return not _is_empty(self.values.get(name))

    def first_written(self, *names: str) -> str:
        """Returns the first of a key's several names that the file has, or else the first of all."""
        for name in names:
            if self.has(name):
                return name
        return names[0]

    def skip(self, *names: str) -> None:
        """Marks keys as read, so that they are not reported as lost."""
        self.read_keys.update((*self.key, name) for name in names)

    def skip_prefixed(self, *prefixes: str) -> None:
        """Marks as read every key that begins with one of the prefixes."""
        self.skip(*(name for name in self.values if name.startswith(prefixes)))

    def raw(self, name: str) -> Any:
        """Returns a key's value unchecked, or None if it is left out."""
        self.skip(name)
        if not self.has(name):
            return None
        return self.values[name]

    def get(self, name: str, kind: Any, default: Any = None) -> Any:
        """Returns a key's value, checked against the pydantic type `kind`."""
        value = self.raw(name)
        if value is None:
            return default
        if isinstance(value, dict | list):
            raise self.error(name, "must be one value, not a list or a mapping.")
        return self.structure(name, kind)

    def structure(self, name: str, kind: Any, default: Any = None) -> Any:
        """Returns a key's value as `get` does, where `kind` may be a list or a mapping."""
        value = self.raw(name)
        if value is None:
            return default
        try:
            return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
        except ValidationError as error:
            key = (*self.key, name)
            raise self.document.error(key, problem(error.errors()[0], key)) from None

    def switch(self, name: str, default: bool = False) -> bool:
        """Returns whether a key is on. These tools read YAML 1.1, where `yes` and `off` are switches too."""
        return bool(self.get(name, bool, default))

    def with_yaml_1_1_switches(self, name: str) -> Any:
        """Returns a key's value unchecked, with true or false for each unquoted `yes`, `no`, `on` or `off` in it."""
        return self._with_switches(self.raw(name), (*self.key, name))

    def _with_switches(self, value: Any, key: Key) -> Any:
        if isinstance(value, dict):
            return {name: self._with_switches(item, (*key, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [self._with_switches(item, (*key, index)) for index, item in enumerate(value)]
        return self.switches.get(key, value)

    def any_switch(self, *names: str) -> bool:
        """Returns whether any of the keys is on. It reads all of them."""
        switches = [self.switch(name) for name in names]
        return any(switches)

    @overload
    def text(self, name: str) -> str | None: ...

    @overload
    def text(self, name: str, default: str) -> str: ...

    def text(self, name: str, default: str | None = None) -> str | None:
        """Returns a key's value as it was typed."""
        value = self.raw(name)
        if value is None:
            return default
        if isinstance(value, dict | list):
            raise self.error(name, "must be text, not a list or a mapping.")
        return self.texts[name]

    def required(self, name: str, what: str) -> str:
        """Returns a key's text. If it is missing, the error says `what` to write there."""
        text = self.text(name)
        if not text:
            raise self.error(name, f"is missing. Add it: {what}.")
        return text

    def names(self, name: str, commas: bool = False) -> list[str]:
        """Returns the texts of a list. One text stands for a list of one or, with `commas`, of its parts."""
        items = self.raw(name)
        if isinstance(items, list):
            if any(isinstance(item, dict | list) for item in items):
                raise self.error(name, "must be a list of texts. Put any that has a colon or a bracket in quotes.")
            return [text for text, item in zip(self.texts[name], items, strict=True) if not _is_empty(item)]
        text = self.text(name)
        if text is None:
            return []
        parts = text.split(",") if commas else [text]
        return [part.strip() for part in parts if part.strip()]

    def section(self, name: str) -> "Config":
        """Returns the mapping under a key. It is empty if the key is left out."""
        values = self.raw(name)
        key = (*self.key, name)
        if not values:
            return replace(self, values={}, texts={}, key=key)
        if not isinstance(values, dict):
            raise self.error(name, "must be a mapping. Indent its keys under it.")
        return replace(self, values=values, texts=self.texts[name], key=key)

    def sections(self, name: str) -> list["Config"]:
        """Returns the mappings in the list under a key."""
        items = self.raw(name) or []
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise self.error(name, "must be a list of mappings. Begin each with a dash, as in: - path: train.jsonl")
        return [
            replace(self, values=item, texts=self.texts[name][index], key=(*self.key, name, index))
            for index, item in enumerate(items)
        ]

    def path(self, written: str) -> Path:
        """Resolves a path from the working directory, as the tools do, or else from the file's own folder."""
        written = os.path.expanduser(written)  # noqa: PTH111 (Path's raises for a user that this machine lacks)
        from_working_directory = Path(os.path.normpath(Path.cwd() / written))
        beside_config = Path(os.path.normpath(self.document.folder / written))
        if not is_here(from_working_directory) and is_here(beside_config):
            return beside_config
        return from_working_directory

    def label(self, name: str) -> str:
        """Returns a key's file, line and dotted name, with which a message begins."""
        key = (*self.key, name)
        return f"{self.document.where(key)}: {dotted(key)}"

    def error(self, name: str, what: str) -> InputError:
        """Returns an error whose sentence begins with the key's name, and goes on with `what`."""
        key = (*self.key, name)
        return self.document.error(key, f"{dotted(key)} {what}")

    def cannot_train(self, name: str, what: str, fix: str = "Remove it to sweep without.") -> InputError:
        return self.error(name, f"asks for {what}, which sweeper cannot train. {fix}")

    def refuse(self, methods: Mapping[str, str]) -> None:
        """Raises if any of these keys is on. `methods` says what each key turns on."""
        for name, method in methods.items():
            if self.has(name) and not _is_same(self.values[name], False):
                raise self.cannot_train(name, method)

    def unread(self, harmless: str | None, neutral: Mapping[str, Any]) -> Iterator[str]:
        """Yields the keys that nobody read, except those that match `harmless` or have their value in `neutral`."""
        for name, value in self.values.items():
            if not self.has(name) or (*self.key, name) in self.read_keys:
                continue
            if harmless and re.fullmatch(harmless, name, re.VERBOSE):
                continue
            if name in neutral and _is_same(value, neutral[name]):
                continue
            yield name
