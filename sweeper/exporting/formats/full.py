"""Exports a trial that tuned every weight."""

import shutil

from sweeper.exporting import base_files
from sweeper.exporting.interface import Exported, Request
from sweeper.exporting.side_files import write_side_files
from sweeper.models import whole_model


def write(request: Request) -> Exported:
    choice = request.choice
    folder = request.folder
    base = request.require_base()
    base_files.copy_model_files(base.path, folder)
    for file in [choice.weights / "config.json", *choice.weights.glob("model*.safetensors*")]:
        shutil.copyfile(file, folder / file.name)  # without its mode, so that the user's umask holds
    whole_model.restore_base_form(folder, base.path, choice.variant.spec.train.task.has_head)
    usage = write_side_files(choice, base, folder, request.name, is_adapter=False)
    return Exported(description="A full fine-tune of", library="transformers", usage=usage)
