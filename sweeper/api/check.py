"""`check`: validates a spec, without network or GPU."""

import math
from pathlib import Path

from sweeper.models import adapters
from sweeper.models.architectures import check_objective, quantization_settings
from sweeper.models.model_files import at_hand
from sweeper.session import metrics
from sweeper.session.inputs import quiet_libraries
from sweeper.session.preflight.rehearsal import rehearse
from sweeper.session.preflight.targets import check_targets
from sweeper.session.variants import refuse_per_token
from sweeper.spec.inputs.adapters import is_adapter
from sweeper.spec.loading import Overrides, SpecSource, load_with_folder
from sweeper.spec.settings import Spec
from sweeper.spec.space import describe
from sweeper.store.database import choose_url


def check(source: SpecSource, overrides: Overrides = (), storage: str | None = None) -> Spec:
    """Returns the loaded spec, or raises an error that names its first mistake."""
    spec, workdir = load_with_folder(source, overrides)
    metrics.try_metrics(spec, workdir, print, questions=[], loss_sets={})
    rehearse(spec, workdir)
    choose_url(storage, spec.storage, spec.output_dir)
    if spec.kind.knows_training:
        _check_models(spec)
    return spec


def _check_models(spec: Spec) -> None:
    """Checks each variant against its model's config, where that is on this machine."""
    with_tokenizers = []
    for variant in spec.variants:
        model = variant.spec.built_in()[0]
        if model.adapter and model.adapter.startswith("/"):
            adapters.locate(model.adapter)
        if is_adapter(Path(model.name)):
            continue
        files = at_hand(model)
        if files is None:
            continue
        check_objective(variant.spec, files.config)
        quantization_settings(variant.spec, files.config)
        check_targets(variant.spec, None, files)
        if any(files.path.glob("token*")):
            with_tokenizers.append((variant.spec, files))
    with quiet_libraries():
        refuse_per_token(spec, with_tokenizers)


def summary(spec: Spec) -> str:
    """Says in a few lines how long the study is, what it aims for, and what it searches."""
    aims = " and ".join(f"{objective.direction} {objective.metric}" for objective in spec.objectives)
    lines = [f"{_length_text(spec)} to {aims}."]
    for name, dimension in spec.space.items():
        lines.append(f"  {name}: {describe(dimension)}")
    if not spec.is_plain:
        lines += [f"  variant {variant.label}" for variant in spec.variants]
    return "\n".join(lines)


def _length_text(spec: Spec) -> str:
    limits = []
    if spec.most_trials < math.inf:
        noun = "trials" if spec.most_trials > 1 else "trial"
        limits.append(f"{int(spec.most_trials)} {noun}")
    budget = spec.sweep.budget
    if isinstance(budget, str):
        limits.append(f"{budget} of device time")
    elif budget is not None:
        limits.append(f"{budget:g} full trials' worth of training")
    return " or ".join(limits)
