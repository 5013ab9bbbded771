"""Writes a study's splits: which examples are trained on, which rank the trials, and which are kept for the test."""

import numpy as np

from sweeper.data import sampling
from sweeper.data.labels.classes import all_alike, strata
from sweeper.data.prepared import Prepared
from sweeper.data.rows.examples import Label
from sweeper.data.tokens import token_files
from sweeper.data.tokens.pools import Reader
from sweeper.errors import InputError
from sweeper.models.architectures import Config
from sweeper.spec.objectives import MULTILABEL, REGRESSION
from sweeper.spec.settings import SPLITS

_FAR_FROM_ZERO = 4  # standard deviations


def write_splits(reader: Reader, config: Config, into: Prepared) -> None:
    """Reads every source, and writes the train and eval splits, and the test split if there is one."""
    data = reader.data
    rows = {}
    pools = dict.fromkeys(SPLITS, "train")  # a split without a source of its own is held out of the training pool
    for name in SPLITS:
        if data.sources(name):
            rows[name] = reader.write_pool(name, into)
            pools[name] = name
    all_labels = reader.labels("train", rows["train"], into)
    if all_labels:
        reader.classes.check(all_labels)
    if data.overlap == "drop":
        rows["train"] = _without_overlap(reader, [name for name in rows if name != "train"], into)
    rows |= _hold_out_shares(reader, rows["train"], into)
    for name, most in (("train", data.max_train_examples), ("eval", data.max_eval_examples)):
        labels = reader.labels(pools[name], rows[name], into)
        rows[name] = sampling.sample(rows[name], most, reader.spec.seed, strata(labels))
    if all_labels:
        _settle_labels(reader, all_labels, reader.labels("train", rows["train"], into), config)
    for name in ("train", "eval"):
        reader.write_split(name, pools[name], rows[name], into)
    if "test" in rows:
        write_test(reader, pools["test"], rows["test"], into)


def write_test(reader: Reader, pool: str, rows: np.ndarray, into: Prepared) -> None:
    """Writes the test split, unless nothing is left of it. The other splits must have been written."""
    if reader.data.overlap == "drop":
        used_keys = np.concatenate([into.split("train").keys(), into.split("eval").keys()])
        is_used = np.isin(_keys(into, pool)[rows], used_keys)
        reader.notes.left_out("test", int(is_used.sum()), "their prompts are trained on, or rank the trials")
        rows = rows[~is_used]
    if len(rows):
        reader.write_split("test", pool, rows, into)
    else:
        reader.notes.source = "test"
        reader.notes.warn("Nothing is left of data.test, so the winner will have no test score.")


def _keys(prepared: Prepared, pool: str) -> np.ndarray:
    return token_files.read_index(prepared.path / pool)["key"]


def _without_overlap(reader: Reader, other_pools: list[str], into: Prepared) -> np.ndarray:
    """Returns the training examples whose prompt is in none of the other pools."""
    train_keys = _keys(into, "train")
    overlaps = np.zeros(len(train_keys), bool)
    for pool in other_pools:
        overlaps |= np.isin(train_keys, _keys(into, pool))
    if overlaps.all():
        raise InputError(
            "Every training example has its prompt in data.eval or data.test, so none is left. Give those other rows, "
            "or leave them out to have some held out. To score a model on what it trained on, set data.overlap: keep."
        )
    reader.notes.left_out("train", int(overlaps.sum()), "their prompts are in data.eval or data.test")
    return np.flatnonzero(~overlaps)


def _hold_out_shares(reader: Reader, rows: np.ndarray, into: Prepared) -> dict[str, np.ndarray]:
    """Divides these rows of the training pool among `train` and the splits that are a share of it."""
    keys = _keys(into, "train")[rows]
    labels = reader.labels("train", rows, into)
    positions = sampling.divide(keys, reader.data.shares, strata(labels))
    return {name: rows[positions[name]] for name in positions}


def _settle_labels(reader: Reader, all_labels: list[Label], trained: list[Label], config: Config) -> None:
    """Settles what the head learns, from the labels of all of `data.train`, and from those that training sees."""
    if reader.task is REGRESSION:
        reader.label_spread = _spread_of(trained, reader)
    elif reader.task is MULTILABEL:  # no sample can be sure to hold every class
        reader.label_names = reader.classes.ordered(all_labels, config)
    else:
        reader.label_names = reader.classes.ordered(trained, config)


def _spread_of(labels: list[Label], reader: Reader) -> list[float]:
    """Returns the mean and the standard deviation of a regression's labels."""
    values = np.array(labels, float)
    if values.min() == values.max():
        raise all_alike(labels[0])
    mean = float(values.mean())
    deviation = float(values.std())
    if not reader.is_encoder and abs(mean) > _FAR_FROM_ZERO * deviation:
        reader.notes.warn(
            f"The labels vary little ({deviation:.3g}) beside their mean ({mean:.6g}). A decoder's head has no bias, "
            "so it learns them slowly. Choose an encoder such as BERT, or subtract a constant from them."
        )
    return [mean, deviation]
