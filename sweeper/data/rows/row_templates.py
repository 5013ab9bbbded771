"""Compiles the Jinja templates of `data.template`, which build a role's text from a row's columns."""

import json
import re
from typing import Any

import jinja2
import jinja2.meta
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sweeper.data.chat.tools import with_numbers
from sweeper.data.rows.row import as_text
from sweeper.errors import InputError


def _printed(value: Any) -> Any:
    """Returns a scalar as the text that it would be in a column of its own."""
    text = as_text(value)
    return value if text is None else text


def _dump_json(value: Any, **options: Any) -> str:
    return json.dumps(with_numbers(value), **options)


_JINJA = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_printed)
_JINJA.policies["json.dumps_function"] = _dump_json


def compile_template(role: str, source: str) -> jinja2.Template:
    try:
        return _JINJA.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"data.template.{role} is not valid Jinja: {error.message}") from None


def bare_column(template: str) -> str | None:
    """Returns the column that a template prints, if it prints nothing else."""
    if re.fullmatch(r"""\{\{\s*(\w+|row\.\w+|row\[['"][^'"]+['"]\])\s*\}\}""", template):
        return next(iter(columns_in(template)), None)
    return None


def columns_in(template: str) -> list[str]:
    """Returns the columns that a template names, as variables or through `row`."""
    tree = _JINJA.parse(template)
    names = set(jinja2.meta.find_undeclared_variables(tree))
    row = nodes.Name("row", "load")
    for attribute in tree.find_all(nodes.Getattr):
        if attribute.node == row:
            names.add(attribute.attr)
    for item in tree.find_all(nodes.Getitem):
        if item.node == row and isinstance(item.arg, nodes.Const):
            names.add(str(item.arg.value))
    return sorted(names - {"row", ""})
