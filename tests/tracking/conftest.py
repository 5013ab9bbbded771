import pytest

from tests.support import wandb_server


@pytest.fixture
def server(monkeypatch):
    server = wandb_server.Server()
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", wandb_server.KEY)
    yield server
    server.shutdown()
