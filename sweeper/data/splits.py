"""Which examples are trained on, which rank the trials, and which are kept for the test."""

import numpy as np

from sweeper.data import splitting
from sweeper.data.prepared import Prepared
from sweeper.data.tokens import token_files
from sweeper.data.tokens.pools import Reader
from sweeper.errors import InputError
from sweeper.models.architectures import Config
from sweeper.spec.settings import SPLITS


def write_splits(reader: Reader, config: Config, into: Prepared) -> list[str]:
    """Reads every source. Returns the names of the splits that there are."""
    data = reader.data
    rows = {name: reader.write_pool(name, into) for name in SPLITS if data.sources(name)}
    pools = {name: name if name in rows else "train" for name in SPLITS}
    keys = {name: _keys(into, pools[name]) for name in SPLITS}
    if data.overlap == "drop":
        rows["train"] = _not_held_out(reader, keys["train"], [keys[name] for name in rows if name != "train"])
    pool = rows["train"]
    for name, own in splitting.divide(keys["train"][pool], data.shares, reader.labels("train", pool, into)).items():
        rows[name] = pool[own]
    for name, most in (("train", data.max_train_examples), ("eval", data.max_eval_examples)):
        rows[name] = splitting.sample(rows[name], most, reader.spec.seed, reader.labels(pools[name], rows[name], into))
    if reader.texts and (trained := reader.labels("train", rows["train"], into)) is not None:
        reader.label_names = reader.texts.classes.ordered(set(trained.tolist()), config, reader.notes)
    for name in ("train", "eval"):
        reader.write_split(name, pools[name], rows[name], into)
    if "test" in rows and write_test(reader, pools["test"], rows["test"], into):
        return list(SPLITS)
    return ["train", "eval"]


def write_test(reader: Reader, pool: str, rows: np.ndarray, into: Prepared) -> bool:
    """Once the other splits are written. False if nothing is left of it."""
    if reader.data.overlap == "drop":
        used = np.concatenate([into.split("train").keys(), into.split("eval").keys()])
        is_used = np.isin(_keys(into, pool)[rows], used)
        reader.notes.left_out("test", int(is_used.sum()), "their prompts are trained on, or rank the trials")
        rows = rows[~is_used]
    if not len(rows):
        reader.notes.source = "test"
        reader.notes.warn("Nothing is left of data.test, so the winner will have no test score.")
        return False
    reader.write_split("test", pool, rows, into)
    return True


def _keys(prepared: Prepared, pool: str) -> np.ndarray:
    return token_files.read_index(prepared.path / pool)["key"]


def _not_held_out(reader: Reader, keys: np.ndarray, held_out: list[np.ndarray]) -> np.ndarray:
    """The training examples whose prompt is in none of the other sources."""
    is_held = np.zeros(len(keys), bool)
    for others in held_out:
        is_held |= np.isin(keys, others)
    if is_held.all():
        raise InputError(
            "Every training example has its prompt in data.eval or data.test, so none is left. Give those other rows, "
            "or leave them out to have some held out. To score a model on what it trained on, set data.overlap: keep."
        )
    reader.notes.left_out("train", int(is_held.sum()), "their prompts are in data.eval or data.test")
    return np.flatnonzero(~is_held)
