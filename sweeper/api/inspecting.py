"""`data`: what a spec would train on, before anything does."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from sweeper.api.opening import locate_model, quiet_libraries
from sweeper.data.prepare import Prepared, prepare
from sweeper.errors import InputError
from sweeper.spec.loading import SpecSource, load_spec


def prepare_data(source: SpecSource, overrides: Sequence[str] = ()) -> Prepared:
    spec = load_spec(source, overrides)
    if spec.command:
        raise InputError("This spec runs your own script, so sweeper does not see its data.")
    with quiet_libraries():
        return prepare(spec, locate_model(spec, None))


def shown_examples(prepared: Prepared, count: int) -> Iterator[list[dict[str, Any]]]:
    """The first training examples, each as stretches of text that are or are not targets."""
    from tokenizers import Tokenizer

    file = prepared.tokenizer / "tokenizer.json"
    if not file.exists():
        return
    tokenizer, split = Tokenizer.from_file(str(file)), prepared.split("train")
    for number in range(min(count, len(split))):
        example, stretches, end, shown = split[number], [], 0, 0
        for is_target, run in itertools.groupby(example.mask.tolist()):
            end += len(list(run))
            # Decoded from the start each time: alone, a stretch would lose its leading space.
            text = tokenizer.decode(example.ids[:end].tolist(), skip_special_tokens=False)
            stretches.append({"text": text[shown:], "target": is_target})
            shown = len(text)
        yield stretches
