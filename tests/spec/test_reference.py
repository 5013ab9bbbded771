"""The JSON Schema and the reference page."""

import json

import jsonschema
import pytest
from ruamel.yaml import YAML

from sweeper.spec import reference
from tests.support.commands import ROOT, cli


@pytest.mark.parametrize("path", sorted(ROOT.glob("search_spaces/*.yaml")), ids=lambda path: path.stem)
def test_the_schema_accepts_each_shipped_spec_and_refuses_mistakes(path):
    schema = json.loads(cli("schema").stdout)
    spec = YAML(typ="safe", pure=True).load(path)
    jsonschema.validate(spec | {"sweep": {"timeout": "12h"}}, schema)
    for mistake in ({"sweep": {"trails": 3}}, {"sweep": {"trials": 0}}, {"train": {"method": "qlora"}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(spec | mistake, schema)


def test_the_spec_reference_is_what_the_code_generates():
    assert (ROOT / "docs/spec.md").read_text() == reference.page(), "run: make docs"
