"""The commands. Each imports what it needs when it is called, so that `--help` is instant."""

import os
import sys
from typing import Any

import click

from sweeper.cli import export, init, manage, monitor, prepare, results, run
from sweeper.errors import SweeperError, redact


class _Commands(click.Group):
    """Turns the expected failures into a message and an exit code, with no traceback."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except SweeperError as error:
            _leave(str(error), error.exit_code)
        except KeyboardInterrupt:
            _leave("Interrupted.", 130)
        except BrokenPipeError:
            # Python flushes standard output as it exits, which would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        except OSError as error:
            _leave(f"{error.filename or 'sweeper'}: {error.strerror or error}.", 1)


def _leave(message: str, code: int) -> None:
    try:
        click.echo(redact(message), err=True)
    finally:  # the terminal may be gone
        sys.exit(code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="sweeper")
def main() -> None:
    """Find the best fine-tuning recipe for a model and a dataset.

    STUDY is a study's name or its spec file. Exit codes: 0 done, 1 the work failed, 2 bad input, 128+n signal n.
    """


for _module in (init, prepare, run, monitor, manage, results, export):
    for _command in vars(_module).values():
        if isinstance(_command, click.Command):
            main.add_command(_command)
