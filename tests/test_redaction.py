"""Secrets are hidden in any text, in time that grows only with its length."""

import re
import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from sweeper.errors import redact
from tests.support.commands import cli, script_spec, trials

# The same rule as one pattern, which is plain to read and too slow for long lines.
SECRET = re.compile(
    r"(://[^/:@\s]*:)\S+(?=@)|(password=)[^&\s]+|(\b)hf_[A-Za-z0-9]{30,}|(\b)wandb_v1_\w+", re.IGNORECASE
)
PIECES = ["://", "://me:", ":", "/", "@", " ", "\n", "\xa0", "&", "x", "PassWord=", "hf_", "a1" * 15, "wandb_v1_"]
LONG_LINES = """
from sweeper.errors import redact
for piece in ("http://host:8080/a,", "://:", "://a", "hf_", "password", "wandb_v1", "@"):
    line = piece * (1_000_000 // len(piece))
    assert redact(line) == line
    assert redact(f"x://me:s3cret@{line}").startswith("x://me:***@")
"""


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_what_is_hidden_is_what_the_plain_pattern_hides(text):
    assert redact(text) == SECRET.sub(lambda match: "".join(filter(None, match.groups())) + "***", text)


def test_a_password_may_hold_an_at_sign_and_a_port_is_no_password():
    text = "postgresql://me:p@ss/w:rd@db:5432/x and http://db:5432/?password=abc&user=me"
    assert redact(text) == "postgresql://me:***@db:5432/x and http://db:5432/?password=***&user=me"


def test_a_megabyte_on_one_line_does_not_hang():
    """In quadratic time, these lines take the better part of an hour."""
    subprocess.run([sys.executable, "-c", LONG_LINES], check=True, timeout=60)


def test_a_password_is_hidden_where_a_crashs_line_is_cut_inside_it():
    body = "sys.exit('.' * 280 + ' db://me:' + 's3cret' * 5 + '@host')"
    said = cli("run", script_spec(body, sweep={"trials": 1}), code=1).output
    assert "db://me:***" in trials()[0].error and "s3cret" not in said + trials()[0].error
