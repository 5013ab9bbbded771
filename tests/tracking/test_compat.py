"""The private names of W&B's client that we use. `test_wandb.py` tries what they do."""

from pathlib import Path

from sweeper.tracking.wandb import compat


def test_a_key_that_wandb_login_saved_is_found(monkeypatch):
    Path("netrc").write_text(f"machine saved.invalid\n  login user\n  password {'a' * 40}\n")
    monkeypatch.setenv("NETRC", str(Path("netrc").absolute()))
    assert compat.has_saved_key("https://saved.invalid") and not compat.has_saved_key("https://other.invalid")


def test_the_service_can_still_be_told_to_let_go_of_an_id():
    from wandb.sdk import wandb_setup
    from wandb.sdk.lib.service.service_connection import ServiceConnection

    assert callable(wandb_setup._WandbSetup.assert_service)
    assert "run_id" in ServiceConnection.inform_finish.__code__.co_varnames
