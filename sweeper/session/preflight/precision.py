"""Settles the dtype and the quantisation in which a model trains."""

from sweeper.errors import InputError
from sweeper.launchers import devices
from sweeper.models import architectures, model_files
from sweeper.spec.settings import Spec
from sweeper.store.records import VariantRecord
from sweeper.wording import Say


def with_dtype(
    spec: Spec, stored: VariantRecord | None, slots: list[devices.Slot], files: model_files.ModelFiles
) -> Spec:
    """Returns the spec with `model.dtype` settled: the stored one, or else the fastest that is safe here."""
    model = spec.built_in()[0]
    overflows = architectures.overflows_in_fp16(files.config)
    if model.dtype == "fp16" and overflows:
        raise InputError(f"{model.name} overflows in fp16. Set model.dtype to bf16, fp32 or auto.")
    if model.dtype == "fp16" and not slots[0].gpus:
        raise InputError("dtype: fp16 needs a GPU. Use bf16, fp32 or auto.")
    if model.dtype != "auto":
        return spec
    if stored and "model.dtype" in stored.identity:
        return spec.with_settings({"model.dtype": stored.identity["model.dtype"]})
    return spec.with_settings({"model.dtype": _fastest_dtype(slots, overflows_in_fp16=overflows)})


def _fastest_dtype(slots: list[devices.Slot], *, overflows_in_fp16: bool) -> str:
    if devices.has_bf16(slots):
        return "bf16"
    if slots[0].gpus and not overflows_in_fp16:
        return "fp16"
    return "fp32"


def with_quantization(spec: Spec, stored: VariantRecord | None, files: model_files.ModelFiles, say: Say) -> Spec:
    """Returns the spec with the settings that an already quantised model dictates."""
    dictated = architectures.quantization_settings(spec, files.config)
    if dictated:
        loaded = dictated["model.quantization"].replace("none", "16 bits")
        say(f"The model is already quantised ({architectures.quantized_with(files.config)}), and trains in {loaded}.")
    known = stored.identity if stored else {}
    return spec.with_settings({name: known.get(name, value) for name, value in dictated.items()})
