"""Reads the list or the mapping that a table's cell holds as text: in JSON, or as Python or NumPy printed it."""

import ast
import re
from typing import Any

from sweeper.data.readers.json_scanner import parse_json

# NumPy prints no comma between items. Python would join its `['eight' '8']` into one text.
_ITEM = re.compile(r"""(?P<item>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.]++|[]})])(?P<gap>\s++(?=[-\w'"{[]))?""")


def parsed(text: str) -> Any:
    """Returns the value that a text spells, or else the text itself."""
    for parse in (parse_json, _parse_python):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def unpacked(cell: Any) -> Any:
    """Returns the list or mapping that a cell spells, or else the cell itself."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        value = parsed(cell)
        if isinstance(value, list | dict):
            return value
    return cell


def as_records(value: Any) -> Any:
    """Returns a mapping of equally long lists as a list of mappings. `datasets` stores a list of objects so."""
    if not isinstance(value, dict) or not all(isinstance(column, list) for column in value.values()):
        return value
    if len({len(column) for column in value.values()}) != 1:
        return value
    return [dict(zip(value, record, strict=True)) for record in zip(*value.values(), strict=True)]


def _parse_python(text: str) -> Any:
    tree = ast.parse(_ITEM.sub(_with_comma, text), mode="eval")
    return ast.literal_eval(_WithoutNumpy().visit(tree))


def _with_comma(match: re.Match[str]) -> str:
    if match["gap"]:
        return f"{match['item']}, "
    return match["item"]


class _WithoutNumpy(ast.NodeTransformer):
    """Rewrites `array([1, nan], dtype=float32)` as `[1, None]`."""

    def visit_Call(self, node: ast.Call) -> Any:
        if isinstance(node.func, ast.Name) and node.func.id == "array" and node.args:
            return self.visit(node.args[0])
        return node

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(None) if node.id == "nan" else node
