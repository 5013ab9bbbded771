"""What W&B's client does not offer in public. `tests/tracking/` fails if any of it moves."""

import contextlib
import json
from pathlib import Path
from typing import Any

import wandb
from wandb.sdk import wandb_setup
from wandb.sdk.lib.wbauth import read_netrc_auth


def settings() -> Any:
    """Returns the settings from W&B's variables and files. `wandb.setup()` would also start its service."""
    return wandb_setup.singleton().settings


def mode_saved_for(folder: Path) -> str | None:
    """Returns the mode in that folder's settings file, or else in the user's."""
    in_folder = settings().model_copy(update={"root_dir": str(folder)})
    mode: str | None = in_folder.read_system_settings().all().get("mode")
    return mode


def has_saved_key(server: str) -> bool:
    return bool(read_netrc_auth(host=server))


def release_id(id: str) -> None:
    with contextlib.suppress(Exception):
        wandb.setup().assert_service().inform_finish(run_id=id)


def finish(run: Any, exit_code: int) -> str | None:
    """Finishes the run, and returns why the server refused its data, if it did.

    The client drops such data, returns as usual, and says so only in its log.
    """
    log = Path(run.settings.log_internal)
    run.finish(exit_code=exit_code)
    if not log.exists():
        return None
    for line in log.read_text(errors="replace").splitlines():
        if "filestream: fatal error" in line:
            return json.loads(line)["msg"].partition("fatal error: ")[2]
    return None
