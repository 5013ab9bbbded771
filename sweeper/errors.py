"""The exceptions that users see, and the wording that their messages share."""

import difflib
import os
import re
from collections.abc import Iterable

QUICKSTART_HINT = "To try sweeper on any machine, run the quickstart: sweeper init && sweeper run sweep.yaml"

_SECRET_NAME = re.compile(r"(?:^|_)(?:TOKEN|SECRET|API_?KEY|ACCESS_KEY)$|PASSWORD$", re.IGNORECASE)
# Of a URL's password, this finds only what comes before. It then reaches to the last @ of its word.
_SECRET_TEXT = re.compile(
    r"(?P<user>://[^/:@\s]*:)|(?P<name>password=)[^&\s]+|\bhf_[A-Za-z0-9]{30,}|\bwandb_v1_\w+", re.IGNORECASE
)


class SweeperError(Exception):
    """An expected failure: the command line prints the message alone and exits with `exit_code`."""

    exit_code = 1

    def _render_traceback_(self) -> list[str]:
        """Returns what a notebook shows in place of a traceback."""
        return [f"{type(self).__name__}: {redact(str(self))}"]


class InputError(SweeperError):
    """The spec, the data or an argument is wrong."""

    exit_code = 2


class RunError(SweeperError):
    """The work failed."""


class ScorerFailed(RunError):
    """A user's scorer raised, hung, or returned something other than a number for each answer."""


class ScorerChanged(RunError):
    """A scorer's code is no longer that which gave the stored scores."""


class StoreUnavailable(RunError):
    """The database is down, locked or full; the same call may succeed later."""


class Interrupted(SweeperError):
    """A signal paused the study, or stopped the command."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest choice, or lists them all. It is empty if there are none."""
    options = list(choices)
    if not options:
        return ""
    nearest = difflib.get_close_matches(word.lower(), options, n=1, cutoff=0.6)
    if nearest:
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(options)}."


def redact(text: str) -> str:
    """Returns the text without URL passwords, access tokens, or the values of secret environment variables."""
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return re.sub(r"\S+", lambda word: _redact_word(word[0]), text)


def _redact_word(word: str) -> str:
    """Hides the secrets in a text that has no spaces."""
    # The last @ is looked for only once. Looking from each URL would take quadratic time on a line that has none.
    last_at = word.rfind("@")
    pieces = []
    copied_to = 0
    search_from = 0
    while match := _SECRET_TEXT.search(word, search_from):
        if match["user"] and match.end() >= last_at:  # a host and its port
            search_from = match.start() + 1
            continue
        label = match["user"] or match["name"] or ""
        pieces += [word[copied_to : match.start()], label, "***"]
        copied_to = last_at if match["user"] else match.end()
        search_from = copied_to
    return "".join(pieces) + word[copied_to:]
