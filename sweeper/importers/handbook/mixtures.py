"""Reads the handbook's two ways to mix datasets: `dataset_mixture`, and the older `dataset_mixer`."""

from decimal import Decimal
from pathlib import Path

from sweeper.importers.config import Config, NonNegative
from sweeper.importers.draft import Draft
from sweeper.importers.local_data import Source
from sweeper.importers.shared import sources
from sweeper.importers.shared.datasets import Dataset, RowFormat

# The columns that change an example here, if a dataset has them.
_READ_UNASKED = ("system", "tools", "prompt", "context")


def read_mixture(draft: Draft, mixture: Config) -> list[Dataset]:
    """Returns the datasets of `dataset_mixture`. All are trained on, whatever their splits are called."""
    entries = mixture.sections("datasets")
    train = []
    for entry in entries:
        written = entry.required("id", "a Hub id or a folder")
        source = _source(draft, entry, "id", written, entry.text("config"), entry.text("split", "train"))
        _note_columns(draft, entry, source)
        share = _share(entry, "weight")
        if 0 < share < 1:
            draft.lose(mixture, "datasets", "a weight takes a dataset's first rows, and not a random sample.")
        if share:
            train.append(Dataset(entry, "id", [_first_rows(draft, entry, "weight", source)], RowFormat()))
        draft.lose_unread(entry)
    if not train:
        raise mixture.error("datasets", "has no dataset to train on. Add one with a weight above 0, or give --data.")
    return train


def listed_columns(mixture: Config) -> list[str] | None:
    """Returns the columns that a mixture keeps, if it says. Its datasets all have the same."""
    for entry in mixture.sections("datasets"):
        if entry.has("columns"):
            return entry.names("columns")
    return None


def _note_columns(draft: Draft, entry: Config, source: Source) -> None:
    listed = entry.names("columns")
    if "chat_template_kwargs" in listed:
        draft.lost.append(
            f"{entry.document.name}: chat_template_kwargs: the rows' own values for the template are not read. "
            "Set model.chat_template_args for all rows."
        )
    if not listed:
        return
    present = draft.data.columns(source)
    if present is None:
        draft.assume("The datasets are taken to have no system or tools column beside their listed ones.")
        return
    if missing := [name for name in listed if name not in present]:
        raise entry.error("columns", f"names {missing[0]}, but the columns are: {', '.join(present)}.")
    if unlisted := [name for name in _READ_UNASKED if name in present and name not in listed]:
        draft.lose(entry, "columns", f"sweeper may read {' and '.join(unlisted)} too. Check with sweeper data.")


def read_mixer(draft: Draft, config: Config) -> tuple[list[Dataset], list[Dataset]]:
    """Returns the datasets of `dataset_mixer` to train on, and those to evaluate on, of which all rows count."""
    mixer = config.section("dataset_mixer")
    train_splits, test_splits = _splits(config)
    train = []
    evaluation = []
    for name, subset in zip(mixer.values, _subsets(config, len(mixer.values)), strict=True):
        if _share(mixer, name):
            for split in train_splits:
                source = _first_rows(draft, mixer, name, _source(draft, mixer, name, name, subset, split))
                train.append(Dataset(mixer, name, [source], RowFormat()))
        for split in test_splits:
            source = _source(draft, mixer, name, name, subset, split, is_eval=True)
            if not isinstance(source, str):  # A file has no test split.
                evaluation.append(Dataset(mixer, name, [source], RowFormat()))
    if not train:
        raise config.error("dataset_mixer", "has no dataset to train on. Give one a share above 0, or give --data.")
    return train, evaluation


def _splits(config: Config) -> tuple[list[str], list[str]]:
    """Returns the splits to train on and those to evaluate on, which the handbook tells apart by their names."""
    splits = config.names("dataset_splits") or ["train", "test"]
    train = [split for split in splits if "train" in split]
    test = [split for split in splits if split not in train]
    if not train or not all("test" in split for split in test):
        raise config.error("dataset_splits", "needs a split with train in its name, and train or test in every other.")
    return train, test


def _subsets(config: Config, count: int) -> list[str | None]:
    """Returns each dataset's configuration."""
    subsets = config.structure("dataset_configs", list[str | None], [None] * count)
    if len(subsets) != count:
        raise config.error("dataset_configs", f"has {len(subsets)} names for {count} datasets. Give one for each.")
    return list(subsets)


def _source(
    draft: Draft, config: Config, key: str, written: str, subset: str | None, split: str, is_eval: bool = False
) -> Source:
    if subset == "default" and not sources.is_on_hub(config, written):
        subset = None
    return sources.at_path(draft, config, key, written, subset, split, is_eval)


def _share(config: Config, key: str) -> Decimal:
    share = config.get(key, NonNegative, 1)
    if share > 1:
        raise config.error(key, f"is {share:g}, but it is the share of the dataset's rows to take. Give 1 or less.")
    return Decimal(str(share))


def _first_rows(draft: Draft, config: Config, key: str, source: Source) -> Source:
    """Returns the share of a source's rows that stands at `key`."""
    share = _share(config, key)
    if share == 1:
        return source
    whole = {"hub": source} if isinstance(source, str) else source
    split = whole.get("split", "train")
    if "[" in split or "+" in split:
        raise config.error(key, f"takes a share of {split}, which is a slice already. Narrow that slice instead.")
    if Path(whole["hub"]).is_absolute() and (rows := draft.data.row_count(source)):
        return whole | {"split": f"{split}[:{max(1, int(rows * float(share)))}]"}
    percent = max(1, round(share * 100))
    if percent != share * 100:
        fix = f"Write {split}[:N] for its first N rows."
        draft.lose(
            config, key, f"a slice takes whole percents, so it is {percent}%, not {float(share * 100):g}%. {fix}"
        )
    return whole | {"split": f"{split}[:{percent}%]"}
