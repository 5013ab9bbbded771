"""Specs that were pasted from a web page, which has no-break spaces."""

from pathlib import Path

import pytest

from sweeper.errors import InputError
from sweeper.spec.loading.document import from_file


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("model:\n  name:\xa0org/model\n", 2),
        ("model:\n  dtype: fp32\n  name:\xa0org/model\nseed: 1\n", 3),
        ("model:\n\xa0\xa0name: org/model\n", 2),
    ],
)
def test_a_no_break_space_that_changes_the_structure_is_named(text, line):
    Path("mine.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=f"mine.yaml:{line}: .*no-break space"):
        from_file(Path("mine.yaml"))


def test_a_no_break_space_in_text_stays():
    Path("mine.yaml").write_text("data:\n  system: Rule:\xa0be brief\nsearch:\n  x: ['a:\xa0b']\n", encoding="utf-8")
    assert from_file(Path("mine.yaml")).values == {
        "data": {"system": "Rule:\xa0be brief"},
        "search": {"x": ["a:\xa0b"]},
    }
