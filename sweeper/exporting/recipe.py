"""Writes the spec that trains an exported trial's recipe once more."""

from pathlib import Path

from sweeper.spec.loading import as_written
from sweeper.spec.loading.document import to_yaml
from sweeper.spec.settings import Train
from sweeper.store.records import VariantRecord
from sweeper.store.views import Trial

_FOR_ONE_TRIAL = {
    "metric", "direction", "limits", "evaluate_at", "select", "generation", "checkpoint_every", "stall_timeout",
}  # fmt: skip


def final_spec(variant: VariantRecord, trial: Trial) -> str:
    spec = variant.spec
    model, _ = spec.built_in()
    written = as_written(spec)
    values = {name: value for name, value in written.items() if name not in ("study", "output_dir", "search")}
    if not model.name.startswith("/"):
        values["model"]["revision"] = variant.model_commit
    for name, measure in spec.metrics.items():
        values["metrics"][name] |= measure.function_from(Path(variant.study.workdir))
    values["data"].pop("max_train_examples", None)  # it kept the trials short
    sampled = {name: value for name, value in trial.params.items() if name in Train.model_fields}
    values["train"] = written["train"] | sampled
    values["sweep"] = {name: value for name, value in written["sweep"].items() if name in _FOR_ONE_TRIAL}
    head = f"# Trial {trial.number}'s recipe. With no search, `sweeper run` trains it once: point data.train at more.\n"
    return head + to_yaml({"study": f"{spec.study[:80]}-final", **values})
