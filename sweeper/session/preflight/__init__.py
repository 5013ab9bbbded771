"""Finds the devices, the model and the tokens, and checks all that can be checked before a trial starts."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from sweeper import launchers
from sweeper.data.fingerprints import Inputs
from sweeper.data.prepared import Prepared, TrainedLengths
from sweeper.data.summary import Summary
from sweeper.driver.kinds import ReadyVariant, Setup
from sweeper.driver.kinds.built_in import BuiltInSetup
from sweeper.driver.kinds.script import ScriptSetup
from sweeper.driver.tools import model_shapes
from sweeper.errors import InputError, RunError
from sweeper.launchers import devices
from sweeper.launchers.devices import Slot
from sweeper.metrics.scoring import fingerprint
from sweeper.models import architectures, model_files
from sweeper.session import metrics
from sweeper.session.identity import refuse_changes
from sweeper.session.inputs import located, quiet_libraries, tokens_of
from sweeper.session.preflight import probe
from sweeper.session.preflight.precision import with_dtype, with_quantization
from sweeper.session.preflight.targets import check_targets
from sweeper.session.stored_spec import stored_variant_spec
from sweeper.session.variant_records import DIFFERENT_ANSWERS, answers_differ
from sweeper.session.variants import Variants, WantedVariant, eval_digest
from sweeper.sizing.estimate import Shape
from sweeper.spec.loading import Overrides
from sweeper.spec.settings import Resources, Spec
from sweeper.spec.space import extremes
from sweeper.spec.trial import TrialSettings
from sweeper.store.records import StudyRecord, VariantRecord
from sweeper.wording import Say

# To submit leaves whatever depends on the devices for the machine that it runs on. To merge needs any device.
Purpose = Literal["train", "submit", "merge"]


def set_up(
    spec: Spec,
    workdir: Path,
    stored: StudyRecord | None,
    say: Say,
    trust_data: bool,
    purpose: Purpose = "train",
    needed: Collection[str] = (),
) -> Setup:
    """Finds the devices, the model and the tokens. With `trust_data`, the study's own tokens are used as they are.

    A variant that cannot be set up is left out, unless it is `needed`.
    """
    slots = [] if purpose == "submit" else _slots(spec, say)
    if not spec.kind.knows_training:
        if stored is not None:
            refuse_changes(stored, spec, None, None)
        return ScriptSetup(spec, workdir, slots)
    variants = Variants(spec, stored, say, needed)
    with quiet_libraries():
        return _Preflight(workdir, slots, purpose, trust_data).set_up_study(variants)


def set_up_for_exporting(stored: VariantRecord, overrides: Overrides, say: Say, *, has_just_trained: bool) -> Setup:
    """Sets a stored variant up for one process, which runs wherever its folder is, with or without the study's GPUs."""
    spec = stored_variant_spec(stored, overrides)
    devices = spec.resources.devices if overrides or has_just_trained else "auto"
    anywhere = Resources.model_validate({"devices": devices, "devices_per_trial": "all"})
    return set_up_stored(spec.with_settings({"resources": anywhere}), stored, say, purpose="merge")


def set_up_stored(spec: Spec, stored: VariantRecord, say: Say, purpose: Purpose) -> Setup:
    """Sets up one stored variant alone, on its own tokens. `spec` holds its settings."""
    slots = [] if purpose == "submit" else _slots(spec, say)
    preflight = _Preflight(Path(stored.study.workdir), slots, purpose, trust_data=True)
    rows = Prepared(stored.study.folder.data / stored.eval_rows) if stored.eval_rows else None
    wanted = WantedVariant(stored.key, stored.label, spec, stored)
    with quiet_libraries():
        return preflight.setup_of_one(preflight.set_up_variant(wanted, rows, say, say_counts=say))


@dataclasses.dataclass(frozen=True)
class _Preflight:
    """Sets up the built-in trainer's variants on this machine."""

    workdir: Path
    slots: list[Slot]
    purpose: Purpose
    trust_data: bool

    def set_up_study(self, variants: Variants) -> Setup:
        digest = self._checked_eval_digest(variants.spec, variants.stored)
        rows = variants.share_eval_rows()
        ready = {}
        for wanted in variants.sound():
            say = functools.partial(variants.tell, wanted)
            say_counts = functools.partial(say, even_if_said=True)
            with variants.tolerated(wanted):
                variant = self.set_up_variant(wanted, rows, say, say_counts)
                if self.purpose == "train" and probe.is_due(variant, wanted):
                    probe.run(self.setup_of_one(variant), variant.key, say_counts)
                ready[wanted.key] = variant
        if answers_differ(ready.values()):
            variants.say(DIFFERENT_ANSWERS)
        first = next(iter(ready.values()))
        if rows is None:
            return self.setup_of_one(first)
        fingerprints = dict(first.fingerprints)
        for name in first.loss_sets:
            fingerprints[name] = self._set_fingerprint(variants.spec, variants.stored, name)
        return BuiltInSetup(
            variants.spec,
            self.workdir,
            self.slots,
            variants=ready,
            faults=variants.faults,
            eval_rows=rows.path.name,
            data_digest=digest,
            fingerprints=fingerprints,
        )

    def setup_of_one(self, variant: ReadyVariant) -> Setup:
        """Returns the setup of a study that is its one variant, with that variant's settings and identity."""
        return BuiltInSetup(
            variant.spec,
            self.workdir,
            self.slots,
            variants={variant.key: variant},
            model_commit=variant.model_commit,
            data_digest=variant.data_digest,
            fingerprints=variant.fingerprints,
        )

    def _checked_eval_digest(self, spec: Spec, stored: StudyRecord | None) -> str | None:
        """Checks the identity that searched variants share, and returns its digest. A plain study has its variant's."""
        if spec.is_plain:
            return None
        if stored is None:
            return eval_digest(spec)
        digest: str = stored.identity["the data's content"] if self.trust_data else eval_digest(spec)
        refuse_changes(stored, spec, None, digest)
        return digest

    def _set_fingerprint(self, spec: Spec, stored: StudyRecord | None, name: str) -> str:
        """Returns a `loss` metric's fingerprint by its files, since each variant has other tokens of it."""
        if stored and self.trust_data and name in stored.scored_with:
            is_unchanged = stored.spec.metrics.get(name) == spec.metrics[name]
            if is_unchanged:
                return stored.scored_with[name]
        content = Inputs(spec.with_settings({"data.eval": spec.metrics[name].data}), "").content("eval")
        return fingerprint(spec.measures[name], repr(content))

    def set_up_variant(self, wanted: WantedVariant, rows: Prepared | None, say: Say, say_counts: Say) -> ReadyVariant:
        """Finds and checks one variant's model, tokens and metrics. `rows` are those that it shares with others."""
        stored = wanted.stored
        trust_data = self.trust_data or wanted.is_removed
        spec, files = self._model(wanted, say)
        if stored is not None:
            refuse_changes(stored, spec, files.commit, stored.identity.get("the data's content"))
        prepared = tokens_of(spec, files, stored, say, trust_data, rows)
        if stored is not None:
            refuse_changes(stored, spec, files.commit, prepared.digest())
        summary = prepared.read_summary()
        say_counts(_counts_line(summary))
        for line in summary.warnings():
            say(line)
        shape = None
        if self.purpose == "train":
            shape = _largest_shape(spec, files, self.slots, prepared, is_new=stored is None)
        lengths = TrainedLengths.of(prepared, spec)
        ready = ReadyVariant(
            key=wanted.key,
            label=wanted.label,
            spec=spec,
            model_path=files.path,
            model_commit=files.commit,
            data_path=prepared.path,
            data_digest=prepared.digest(),
            hidden_size=files.hidden_size,
            examples=summary.train.examples,
            longest=lengths.longest,
            target_share=lengths.target_share,
            shape=shape,
        )
        ready = metrics.with_data(ready, files, stored, trust_data, say)
        fingerprints = self._fingerprints(ready, stored, say)
        model_files.fetch_weights(spec.built_in()[0], files)
        parameters = model_files.parameter_count(files) if rows else 0
        return dataclasses.replace(ready, fingerprints=fingerprints, parameters=parameters)

    def _model(self, wanted: WantedVariant, say: Say) -> tuple[Spec, model_files.ModelFiles]:
        """Returns the settings with the model's quantisation and dtype settled, and the model's files."""
        stored = wanted.stored
        if self.purpose == "train":
            _check_strategy(wanted.spec, self.slots)
            _check_kernels(wanted.spec, self.slots)
        spec, files = located(wanted.spec, stored)
        spec = with_quantization(spec, stored, files, say)
        check_targets(spec, stored, files)
        if self.purpose == "train":
            spec = with_dtype(spec, stored, self.slots, files)
            if spec.built_in()[0].dtype == "bf16" and not devices.has_bf16(self.slots):
                say("This CPU has no bf16 instructions: model.dtype fp32 would be many times faster.")
        elif stored and spec.built_in()[0].dtype == "auto":
            spec = spec.with_settings({"model.dtype": stored.identity.get("model.dtype", "auto")})
        return spec, files

    def _fingerprints(self, variant: ReadyVariant, stored: VariantRecord | None, say: Say) -> dict[str, str]:
        if self.purpose == "merge" and stored and stored.study.scored_with:
            return stored.study.scored_with
        return metrics.try_metrics(
            variant.spec, self.workdir, say, questions=variant.questions, loss_sets=variant.loss_sets
        )


def _counts_line(summary: Summary) -> str:
    line = f"Data: {summary.train.examples:,} training and {summary.eval.examples:,} eval examples."
    if summary.test:
        line += f" {summary.test.examples:,} more are kept for the test."
    return line


def _slots(spec: Spec, say: Say) -> list[Slot]:
    is_one_process = spec.resources.parallelism.splits_layers
    slots, warnings = launchers.active().find_slots(spec.resources, spec.kind.spans_nodes and not is_one_process)
    for line in warnings:
        say(line)
    if is_one_process:
        return [slot.alone() for slot in slots]
    return list(slots)


def _check_strategy(spec: Spec, slots: list[Slot]) -> None:
    """Refuses a strategy that this machine cannot run."""
    strategy = spec.resources.parallelism
    if strategy.needs_gpus and not slots[0].gpus:
        raise InputError(
            f"strategy: {strategy.name} needs GPUs; on the CPU it would silently be DDP. Use zero3 or ddp."
        )
    if strategy.zero_stage and find_spec("deepspeed") is None:
        raise InputError(f"strategy: {strategy.name} needs DeepSpeed. Install sweeper's deepspeed extra.")


def _check_kernels(spec: Spec, slots: list[Slot]) -> None:
    """Refuses an attention kernel or a dtype that this machine cannot run."""
    model, _ = spec.built_in()
    on_gpus = bool(slots[0].gpus)
    if model.attention == "flash_attention_2" and not (on_gpus and find_spec("flash_attn")):
        raise InputError("attention: flash_attention_2 needs a GPU and the flash-attn package. Use auto.")
    if model.dtype == "bf16" and on_gpus and not devices.has_bf16(slots):
        raise InputError(f"dtype: bf16 is not supported by the {slots[0].gpus[0].name}. Use fp16 or auto.")


def _largest_shape(
    spec: Spec, files: model_files.ModelFiles, slots: list[Slot], prepared: Prepared, is_new: bool
) -> Shape | None:
    """Returns the shape of the largest trial's model, from which a GPU's first micro-batch is estimated.

    It is also built where PEFT may refuse it, since adapters on experts have few options. Otherwise it is None.
    """
    points = extremes(spec.space)[-1:]
    train = TrialSettings.of(spec, points[0]).train
    may_refuse = architectures.has_experts(files.config) and (train.lora_dropout or train.use_dora)
    adapter = spec.built_in()[0].adapter
    shape = None
    with contextlib.suppress(RunError):  # a model's own code may not build without weights, and still train
        if may_refuse or slots[0].gpus or (adapter and is_new):
            (shape,) = model_shapes(spec, files.path, points, prepared)
    if adapter and shape and shape.adapts_experts:
        raise InputError(f"Adapters on experts cannot be joined with {adapter}. Name other layers in target_modules.")
    return shape
