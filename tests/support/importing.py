"""Runs `init --from` on a config, and reads the spec that it writes."""

import json
import textwrap
from pathlib import Path

from sweeper.data.readers.sources import read_source
from sweeper.data.rows.formats import RowParser
from sweeper.data.rows.row import Row
from sweeper.spec import load_spec
from tests.support.commands import cli, write_spec

AXOLOTL = {"base_model": "acme/base", "learning_rate": 2e-4, "datasets": [{"path": "acme/rows", "type": "alpaca"}]}
AXOLOTL_LORA = AXOLOTL | {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": True}
FACTORY = {"model_name_or_path": "acme/base", "dataset": "mine"}
TRL = {"model_name_or_path": "acme/base", "dataset_name": "acme/rows"}
CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]}
SECRET = "hush-0123456789"


def start_offline(monkeypatch):
    """Leaves no GPU and no Hub, and one dataset for LLaMA-Factory."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    describe(mine={"hf_hub_url": "acme/rows"})


def describe(folder="data", **entries):
    """Writes LLaMA-Factory's list of datasets."""
    Path(folder).mkdir(exist_ok=True, parents=True)
    Path(folder, "dataset_info.json").write_text(json.dumps(entries, indent="\t"))


def written(config, name="theirs"):
    """Writes a config, given as a mapping or as YAML, and returns its file."""
    if isinstance(config, dict):
        return write_spec(config, name)
    Path(f"{name}.yaml").write_text(textwrap.dedent(config).lstrip("\n"))
    return f"{name}.yaml"


class Converted:
    """The spec that a config becomes. `first` is its first trial, and `lost` the keys that were not carried over."""

    def __init__(self, config, *options, name="theirs", folder="new"):
        self.said = cli("init", folder, "--from", written(config, name), *options).output
        self.path = Path(folder, "sweep.yaml")
        self.spec = load_spec(self.path)
        self.model, self.data = self.spec.built_in()
        self.first = self.spec.train_with(self.spec.sweep.start_from[0])
        lines = self.said.partition("Not carried over:\n")[2].splitlines()[:-1]
        self.lost = {line.split(": ")[1] for line in lines}

    def example(self, **row):
        """Returns the example that the spec makes of a row."""
        parser = RowParser(self.data, task=self.spec.train.task)
        return next(parser.examples([Row("row", row)]))[1]


def refusal(config, *options, name="theirs"):
    """Returns the message with which a config is refused."""
    said = cli("init", "new", "--from", written(config, name), *options, code=2).stderr
    assert not Path("new").exists()
    return said


def texts_of(data, purpose="train"):
    texts = []
    for source in data.sources(purpose):
        for rows in read_source(source, purpose, lambda names: "text" in names):
            texts.extend(row.fields["text"] for row in rows)
    return texts
