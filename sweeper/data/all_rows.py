"""Makes the tokens of a final model: a copy of a study's, whose training split has every row but the test set's."""

import shutil

import numpy as np

from sweeper.data.labels.stored import describe
from sweeper.data.prepared import Prepared, measure
from sweeper.data.tokens import heads, token_files
from sweeper.data.tokens.token_files import Split

_POOL = "all"


def write(stored: Prepared, eval_rows: Prepared, into: Prepared) -> None:
    """Writes them from the pools of `stored`, which also hold the rows that were sampled out or left out.

    `eval_rows` are the tokens that have all of `data.eval`. Usually they are the stored ones.
    """
    # The untuned model's outputs are kept by each example's place in its split.
    shutil.copytree(stored.path, into.path, ignore=shutil.ignore_patterns("untuned-*"), dirs_exist_ok=True)
    train = Split(stored.path, "train", whole_pool=True)
    held_out = Split(eval_rows.path, "eval", whole_pool=True)
    pools = [train]
    is_wanted = _is_trainable(train, stored)
    if held_out.pool != train.pool:
        pools.append(held_out)
        is_wanted = np.concatenate([is_wanted, _is_trainable(held_out, stored) & ~_is_copy(held_out, train)])
    token_files.join_pools(into.path / _POOL, pools)
    labels = None
    if train.has_labels:
        joined = [pool.labels.label(example) for pool in pools for example in range(len(pool))]
        labels = describe(train.label_names, joined)
    token_files.write_split(into.path, "train", _POOL, np.flatnonzero(is_wanted), train.has_pairs, labels)

    names = into.split_names()
    summary = stored.summary_json() | measure(into, names)
    if head := stored.read_summary().head:
        summary["head"] = heads.with_free_filler(head, [into.split(name) for name in names]).to_json()
    into.save_summary(summary)


def _is_trainable(pool: Split, stored: Prepared) -> np.ndarray:
    """Returns whether each example is outside the test set, and for a classifier, has only its classes."""
    is_trainable = np.ones(len(pool), bool)
    if "test" in stored.split_names():
        # Under `overlap: keep`, the trials themselves may have trained on some of the test set's prompts.
        test_keys = np.setdiff1d(stored.split("test").keys(), stored.split("train").keys())
        is_trainable &= ~np.isin(pool.keys(), test_keys)
    if pool.has_labels:
        is_trainable &= [pool.labels.is_known(example) for example in range(len(pool))]
    return is_trainable


def _is_copy(held_out: Split, train: Split) -> np.ndarray:
    """Returns whether each held-out example also stands in the training data, with the same answer."""
    with_same_prompt = np.flatnonzero(np.isin(train.keys(), held_out.keys())).tolist()
    contents = {_content(train, example) for example in with_same_prompt}
    return np.array([_content(held_out, example) in contents for example in range(len(held_out))])


def _content(split: Split, example: int) -> tuple[object, ...]:
    label = split.labels.label(example) if split.has_labels else None
    return label, *(side.ids.tobytes() for side in split.sequences(example))
