"""Parses YAML into plain values, and remembers which line or which `--set` each one came from."""

import copy
import io
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from sweeper import charsets
from sweeper.errors import InputError, redact
from sweeper.wording import printable

Key = tuple[str | int, ...]  # the path to a value, such as ("sweep", "start_from", 0)

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 20

# Here 007, 1.50 and true are text, as typed.
_TEXT_SETTINGS = {
    "study", "output_dir", "command", "model.name", "model.revision", "model.pad_token", "model.added_tokens",
    "data.system", "data.encoding",
    "data.train", "data.columns", "data.template", "data.eval.config", "data.eval.revision",
    "data.test.config", "data.test.revision", "resources.slurm.time", "resources.slurm.partition",
    "resources.slurm.account", "resources.slurm.setup", "resources.slurm.sbatch_args",
    "wandb.project", "wandb.entity", "wandb.tags",
}  # fmt: skip
# YAML takes a no-break space, as text pasted from a web page has, for a letter: in an indent, or after a name's colon.
_NO_BREAK_SPACE = re.compile(r" *([\w.]+:)?\xa0")
_RETYPE_SPACE = "This line has a no-break space where YAML needs a plain one. Type its spaces again."


def to_yaml(values: Mapping[str, Any]) -> str:
    """Returns the values as block YAML, in their given order."""
    writer = YAML(typ="safe", pure=True)
    writer.default_flow_style = False
    writer.width = 10_000
    writer.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    writer.dump(dict(values), text)
    return text.getvalue()


def dotted(key: Key) -> str:
    """Returns a key as messages show it, such as `sweep.start_from[0]`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")


@dataclass
class Document:
    """Holds the values of a file, which the loader rewrites in place, and where each was written."""

    name: str
    folder: Path
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[Key, str] = field(default_factory=dict)  # such as `spec.yaml:14` or `--set seed`
    overridden: set[Key] = field(default_factory=set)
    borrowed: set[Key] = field(default_factory=set)  # required settings that only the search gives

    def where(self, key: Key) -> str:
        """Returns the place of `key`, or of its nearest written parent."""
        while key and key not in self.origins:
            key = key[:-1]
        return self.origins.get(key, self.name)

    def error(self, key: Key, problem: str) -> InputError:
        """Returns an error that starts with the place of `key`, and shows no password."""
        return InputError(redact(f"{self.where(key)}: {problem}"))

    def get(self, *key: str) -> Any:
        """Returns the value at `key`, or None if there is none."""
        value: Any = self.values
        for part in key:
            if not isinstance(value, dict):
                return None
            value = value.get(part)
        return value

    def is_overridden(self, key: Key) -> bool:
        return any(key[:length] in self.overridden for length in range(1, len(key) + 1))

    def base_of(self, key: Key) -> Path:
        """Returns the folder that a relative path at `key` starts from."""
        return Path.cwd() if self.is_overridden(key) else self.folder

    def override(self, assignment: str) -> None:
        """Applies one `--set name=value`."""
        name, equals, text = assignment.partition("=")
        key = tuple(name.strip().split("."))
        if not equals or not all(key):
            raise InputError(redact(f"--set {assignment}: write it as name=value, such as sweep.trials=8."))
        origin = f"--set {name}"
        self.origins = {known: place for known, place in self.origins.items() if known[: len(key)] != key}
        section = self.values
        for length, part in enumerate(key[:-1], start=1):
            if not isinstance(section.get(part), dict):
                section[part] = {}
                self.origins[key[:length]] = origin
            section = section[part]
        section[key[-1]] = parse_value(text, origin, key)
        self.origins[key] = origin
        self.overridden.add(key)


def parse_value(text: str, origin: str, key: Key = ()) -> Any:
    """Parses one YAML value from the command line."""
    return Parser(origin, numbered=False).parse(text, key)


def plain(value: Any) -> Any:
    """Returns a value from a Python program, in the types that YAML gives."""
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range) or (hasattr(value, "ndim") and value.ndim):
        return [plain(item) for item in value]
    if hasattr(value, "item"):  # a NumPy scalar
        if str(value.dtype).startswith("float"):
            return float(str(value))  # as it prints, or a 32-bit 0.1 would become 0.10000000149
        return value.item()
    if isinstance(value, Path):
        return str(value)
    return copy.copy(value)


def from_mapping(values: Mapping[str, Any]) -> Document:
    return Document("spec", Path.cwd(), plain(values))


def from_file(path: Path) -> Document:
    parser = Parser(str(path), numbered=True)
    values = parser.parse(read_text(path), ())
    if not isinstance(values, dict):
        raise InputError(f"{path}:1: a spec is a mapping of settings, such as model: and data:. Try sweeper init.")
    return Document(str(path), path.absolute().parent, values, parser.origins)


def read_text(path: Path) -> str:
    """Reads a small hand-written file, in whichever encoding an editor saved it."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path}: larger than {MAX_BYTES:,} bytes, so it is not a settings file.")
    encoding = charsets.detect(io.BytesIO(raw))
    try:
        text = raw.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeError:
        raise InputError(f"{path}: not readable as text. Save it as UTF-8.") from None
    if encoding != "utf-8":
        print(printable(redact(charsets.notice(path, encoding, text.split("\n")))), file=sys.stderr)
    return text


def _locate(error: MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    """Returns the line that caused a syntax error, counted from 0, and a hint on how to fix it."""
    context = error.context_mark
    mark = error.problem_mark or context
    for place in (context, mark):
        if place and _NO_BREAK_SPACE.match(lines[place.line]):
            return place.line, _RETYPE_SPACE
    if context and context.line != mark.line and "flow" in str(error.context):
        return mark.line, f"A bracket opened on line {context.line + 1} may be unclosed."
    if "\t" in lines[mark.line]:
        return mark.line, "Indent with spaces, not tabs."
    return mark.line, "Check the indentation, brackets and quotes."


class Parser:
    """Builds plain values from YAML's nodes, and notes the place of each in `origins`."""

    def __init__(self, name: str, numbered: bool) -> None:
        self.name = name
        self.numbered = numbered
        self.origins: dict[Key, str] = {}
        self.count = 0
        self.yaml = YAML(typ="safe", pure=True)  # YAML 1.2: 1e-4 is a number, and no is text

    def place(self, line: int) -> str:
        return f"{self.name}:{line + 1}" if self.numbered else self.name

    def parse(self, text: str, key: Key) -> Any:
        """Returns the value of `text`, which stands at `key` in a spec."""
        try:
            node = self.yaml.compose(text)
            if node is None:
                return None
            return self.value(node, key)
        except MarkedYAMLError as error:
            line, hint = _locate(error, text.split("\n"))
            raise InputError(redact(f"{self.place(line)}: not valid YAML: {error.problem}. {hint}")) from None
        except (YAMLError, RecursionError, ValueError) as error:
            raise InputError(redact(f"{self.name}: not valid YAML: {str(error).splitlines()[0]}.")) from None

    def value(self, node: Node, key: Key) -> Any:
        self.count += 1
        if self.count > MAX_VALUES or len(key) > MAX_DEPTH:
            raise InputError(f"{self.place(node.start_mark.line)}: too large or too deeply nested for a spec.")
        if isinstance(node, MappingNode):
            return self.mapping(node, key)
        if isinstance(node, SequenceNode):
            for index, item in enumerate(node.value):
                self.origins[(*key, index)] = self.place(item.start_mark.line)
            return [self.value(item, (*key, index)) for index, item in enumerate(node.value)]
        return self.scalar(node, key)

    def scalar(self, node: Node, key: Key) -> Any:
        kind = str(node.tag).rsplit(":", 1)[-1]
        as_typed = any(dotted(key[:length]) in _TEXT_SETTINGS for length in (1, 2, 3))
        if key[:2] == ("sweep", "limits") and node.value.startswith("+"):  # a change, and no number
            as_typed = True
        if not as_typed:
            self.refuse_no_break_space(node)
        if kind in ("timestamp", "value", "binary") or (as_typed and kind != "null"):
            return node.value
        return self.yaml.constructor.construct_object(node)

    def refuse_no_break_space(self, node: Node) -> None:
        is_unquoted = getattr(node, "style", None) is None
        if is_unquoted and _NO_BREAK_SPACE.match(node.value):
            raise InputError(f"{self.place(node.start_mark.line)}: not valid YAML. {_RETYPE_SPACE}")

    def mapping(self, node: MappingNode, key: Key) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        written: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for name_node, item in node.value:
            name = name_node.value
            line = name_node.start_mark.line
            if not isinstance(name, str):
                raise InputError(f"{self.place(line)}: a value that starts with {{ must be in quotes.")
            self.refuse_no_break_space(name_node)
            if name == "<<":
                inherited = self.merged(item, key, line) | inherited
                continue
            if name in written:
                raise InputError(
                    f"{self.place(line)}: {dotted((*key, name))} is set twice, first on line {lines[name] + 1}. "
                    "Remove one."
                )
            lines[name] = line
            self.origins[(*key, name)] = self.place(line)
            written[name] = self.value(item, (*key, name))
        return inherited | written

    def merged(self, node: Node, key: Key, line: int) -> dict[str, Any]:
        """Returns what a `<<` on that line brings in. In a list of mappings, an earlier one overrides a later one."""
        parents = node.value if isinstance(node, SequenceNode) else [node]
        inherited: dict[str, Any] = {}
        for parent in parents:
            values = self.value(parent, key)
            if not isinstance(values, dict):
                raise InputError(f"{self.place(line)}: << takes a mapping.")
            inherited = values | inherited
        return inherited
