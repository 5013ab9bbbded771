"""Writes the tokenizer and the generation config, with which an export reads and stops as it did in training."""

from pathlib import Path

from sweeper.exporting.choice import Choice
from sweeper.exporting.prompting import read_prompting
from sweeper.exporting.side_files import generation, tokenizer
from sweeper.exporting.usage import Usage
from sweeper.models.model_files import ModelFiles
from sweeper.session.inputs import quiet_libraries


def write_side_files(choice: Choice, base: ModelFiles | None, folder: Path, name: str, *, is_adapter: bool) -> Usage:
    """Adds them to the weights in `folder`, and returns how the whole is used. The card calls the folder `name`."""
    model, data = choice.variant.spec.built_in()
    with quiet_libraries():
        prompting = read_prompting(choice.variant, choice.weights, base)
        stop_tokens = []
        if prompting.head is None:
            stop_tokens = generation.write_stop_tokens(folder, prompting, base)
        has_new_template = tokenizer.write(folder, prompting, base, model)
        opening = prompting.opening(adds_special_tokens=data.add_special_tokens is not False)
    return Usage(
        folder=name,
        is_adapter=is_adapter,
        config=base.config if base else {},
        encoder_decoder=prompting.encoder_decoder,
        head=prompting.head,
        row_format=prompting.row_format,
        chat=prompting.chat,
        has_new_template=has_new_template,
        opening=opening,
        stop_tokens=stop_tokens,
        max_new_tokens=prompting.max_new_tokens,
    )
