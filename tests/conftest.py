import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import grpo, postgres, tiny, warm

# Nothing here may report to anyone, or find a developer's own account or database.
for name in [name for name in os.environ if name.startswith(("WANDB_", "SWEEPER_", "SLURM"))]:
    del os.environ[name]
os.environ.update(
    WANDB_ERROR_REPORTING="false",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9",
    NETRC=os.devnull,
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",  # tiny models gain nothing from threads, and tests run side by side
    TORCHDYNAMO_DISABLE="1",  # or bitsandbytes imports the compiler, which is a quarter of a worker's start
)
if warm.is_wanted():  # on a machine without a GPU
    os.environ["CXX"] = str(Path(__file__).parent / "support/g++")
    os.environ["TORCH_EXTENSIONS_DIR"] = str(Path(sys.prefix, "torch-extensions"))  # apart from a developer's own
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of a thousand processes would compile sweeper anew
gc.set_threshold(100_000)  # with torch imported, each full collection visits a million objects
settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    if warm.is_wanted() and not hasattr(config, "workerinput"):  # xdist's workers share their parent's servers
        config.add_cleanup(warm.Servers().close)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


@pytest.fixture(autouse=True)
def cold_starts(request, monkeypatch):
    if any(request.node.get_closest_marker(name) for name in ("cold", "slurm", "packaging")):
        monkeypatch.delenv(warm.ADDRESS_VARIABLE, raising=False)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models("mistral")` is the folder of a tiny model of that architecture."""
    folder = tmp_path_factory.mktemp("models")
    return lambda kind: str(folder / kind) if (folder / kind).exists() else tiny.build_model(kind, folder / kind)


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """The folder of a tiny model whose sampled answers end."""
    return grpo.build_model(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="session")
def postgres_server():
    with postgres.Server() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def storage(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/store.db"
    return request.getfixturevalue("postgres_server").new_database()
