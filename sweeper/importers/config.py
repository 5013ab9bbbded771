"""Another tool's file, read key by key. It remembers which keys were asked for, so that the rest can be listed."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from ruamel.yaml.nodes import Node, ScalarNode

from sweeper.errors import InputError
from sweeper.spec.loading.diagnostics import problem
from sweeper.spec.loading.document import Document, Key, Parser, dotted, read_text
from sweeper.spec.values import Number

Amount = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, lt=1)]


class _AsTyped(Parser):
    """Gives each value as text: a revision may look like a number."""

    def value(self, node: Node, key: Key) -> Any:
        if not isinstance(node, ScalarNode):
            return super().value(node, key)
        # JSON escapes an emoji as two halves, which YAML leaves apart.
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {})


def _is_same(value: Any, default: Any) -> bool:
    if isinstance(value, str) and isinstance(default, bool):
        return value.lower() in (("yes", "on", "true") if default else ("no", "off", "false"))
    return bool(value == default)


@dataclass(frozen=True)
class Config:
    """A mapping in the file. An empty key counts as left out."""

    document: Document
    values: dict[str, Any]
    texts: dict[str, Any]  # the same, as typed
    key: Key = ()
    asked: set[Key] = field(default_factory=set)

    @classmethod
    def read(cls, path: Path) -> "Config":
        parser, text = Parser(str(path), numbered=True), read_text(path)
        values = parser.parse(text, ())
        if not isinstance(values, dict):
            raise InputError(f"{path}:1: expected a mapping of names to values. Is this the right file?")
        texts = _AsTyped(str(path), numbered=True).parse(text, ())
        return cls(Document(str(path), path.absolute().parent, values, parser.origins), values, texts)

    def has(self, name: str) -> bool:
        return not _is_empty(self.values.get(name))

    def first(self, *names: str) -> str:
        """Of a key's several names, the one that is written."""
        return next((name for name in names if self.has(name)), names[0])

    def raw(self, name: str) -> Any:
        self.asked.add((*self.key, name))
        return self.values[name] if self.has(name) else None

    def skip(self, *names: str) -> None:
        self.asked.update((*self.key, name) for name in names)

    def get(self, name: str, kind: Any, default: Any = None) -> Any:
        if (value := self.raw(name)) is None:
            return default
        if isinstance(value, dict | list):
            raise self.error(name, "must be one value, not a list or a mapping.")
        try:
            return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
        except ValidationError as error:
            raise self.document.error((*self.key, name), problem(error.errors()[0], (*self.key, name))) from None

    def switch(self, name: str, default: bool = False) -> bool:
        """These tools read YAML 1.1, where yes and off are switches too."""
        return bool(self.get(name, bool, default))

    def text(self, name: str, default: str = "") -> str:
        if isinstance(value := self.raw(name), dict | list):
            raise self.error(name, "must be text, not a list or a mapping.")
        return default if value is None else self.texts[name]

    def required(self, name: str, what: str) -> str:
        if not (text := self.text(name)):
            raise self.error(name, f"is missing. Add it: {what}.")
        return text

    def names(self, name: str, commas: bool = False) -> list[str]:
        """A list of texts, or one text, which may have `commas` between several."""
        if not isinstance(value := self.raw(name), list):
            parts = self.text(name).split(",") if commas else [self.text(name)]
            return [part.strip() for part in parts if part.strip()]
        if any(isinstance(item, dict | list) for item in value):
            raise self.error(name, "must be a list of texts. Put any that has a colon or a bracket in quotes.")
        return [text for text, item in zip(self.texts[name], value, strict=True) if not _is_empty(item)]

    def section(self, name: str) -> "Config":
        if not isinstance(values := self.raw(name) or {}, dict):
            raise self.error(name, "must be a mapping. Indent its keys under it.")
        return replace(self, values=values, texts=self.texts[name] if values else {}, key=(*self.key, name))

    def sections(self, name: str) -> list["Config"]:
        items = self.raw(name) or []
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise self.error(name, "must be a list of mappings. Begin each with a dash, as in: - path: train.jsonl")
        return [
            replace(self, values=item, texts=self.texts[name][index], key=(*self.key, name, index))
            for index, item in enumerate(items)
        ]

    def path(self, written: str) -> Path:
        """From the working directory, as the tools read it, or else from the file's own folder."""
        written = os.path.expanduser(written)  # noqa: PTH111 (Path's raises for a user that this machine lacks)
        places = [Path(os.path.normpath(base / written)) for base in (Path.cwd(), self.document.folder)]
        return next((place for place in places if is_here(place)), places[0])

    def label(self, name: str) -> str:
        return f"{self.document.where((*self.key, name))}: {dotted((*self.key, name))}"

    def error(self, name: str, what: str) -> InputError:
        return self.document.error((*self.key, name), f"{dotted((*self.key, name))} {what}")

    def cannot_train(self, name: str, what: str, mend: str = "Remove it to sweep without.") -> InputError:
        return self.error(name, f"asks for {what}, which sweeper cannot train. {mend}")

    def refuse(self, methods: Mapping[str, str]) -> None:
        """`methods` says what each key turns on."""
        for name, what in methods.items():
            if self.has(name) and not _is_same(self.values[name], False):
                raise self.cannot_train(name, what)

    def unasked(self, harmless: str, defaults: Mapping[str, Any]) -> Iterator[str]:
        """The keys that nobody read, except those that match `harmless` or have their value in `defaults`."""
        for name, value in self.values.items():
            is_default = name in defaults and _is_same(value, defaults[name])
            is_known = (*self.key, name) in self.asked or re.fullmatch(harmless, name, re.VERBOSE)
            if self.has(name) and not (is_default or is_known):
                yield name


def is_here(path: Path | str) -> bool:
    return os.path.exists(path) or bool(glob.glob(str(path), recursive=True))  # noqa: PTH110, PTH207
