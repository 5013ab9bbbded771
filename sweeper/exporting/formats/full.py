"""Exports a trial that tuned every weight."""

import shutil

from sweeper.exporting import base_files, precision
from sweeper.exporting.interface import Exported, Request
from sweeper.exporting.side_files import write_side_files
from sweeper.models import whole_model
from sweeper.models.architectures import is_encoder


def write(request: Request) -> Exported:
    choice = request.choice
    folder = request.folder
    base = request.require_base()
    base_files.copy_model_files(base.path, folder)
    for file in [choice.weights / "config.json", *choice.weights.glob("model*.safetensors*")]:
        shutil.copyfile(file, folder / file.name)  # without its mode, so that the user's umask holds
    spec = choice.variant.spec
    dtype = None
    notes = []
    if precision.needs_fp32(spec, is_encoder(base.config)):
        dtype = "float32"
        notes.append(f"Serve it in fp32, since {precision.REASON}.")
    whole_model.restore_base_form(folder, base.path, spec.train.task.has_head, dtype)
    usage = write_side_files(choice, base, folder, request.name, is_adapter=False)
    return Exported(description="A full fine-tune of", library="transformers", usage=usage, notes=notes)
