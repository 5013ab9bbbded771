"""What W&B's client does not offer in public. `tests/tracking/` fails if any of it moves."""

import contextlib
import json
from pathlib import Path
from typing import Any

import wandb
from wandb.sdk.lib.wbauth import read_netrc_auth


def has_saved_key(server: str) -> bool:
    return bool(read_netrc_auth(host=server))


def release_id(id: str) -> None:
    with contextlib.suppress(Exception):
        wandb.setup().assert_service().inform_finish(run_id=id)


def finish(run: Any, exit_code: int) -> str | None:
    """Why the server refused the run's data. The client drops it, returns as usual, and says so only in its log."""
    log = Path(run.settings.log_internal)
    run.finish(exit_code=exit_code)
    lines = log.read_text(errors="replace").splitlines() if log.exists() else ()
    fatal = (json.loads(line)["msg"] for line in lines if "filestream: fatal error" in line)
    return next((message.partition("fatal error: ")[2] for message in fatal), None)
