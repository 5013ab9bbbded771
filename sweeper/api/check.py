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
        if is_adapter(Path(model.name)) or not (files := at_hand(model)):
            continue
        check_objective(variant.spec, files.config)
        quantization_settings(variant.spec, files.config)
        check_targets(variant.spec, None, files)
        if any(files.path.glob("token*")):
            with_tokenizers.append((variant.spec, files))
    with quiet_libraries():
        refuse_per_token(spec, with_tokenizers)


def summary(spec: Spec) -> str:
    count, budget = spec.most_trials, spec.sweep.budget
    limits = [f"{int(count)} trial{'s' * (count > 1)}"] if count < math.inf else []
    if budget is not None:
        limits.append(
            f"{budget} of device time" if isinstance(budget, str) else f"{budget:g} full trials' worth of training"
        )
    aims = " and ".join(f"{each.direction} {each.metric}" for each in spec.objectives)
    searched = "".join(f"\n  {name}: {describe(dimension)}" for name, dimension in spec.space.items())
    if not spec.is_plain:
        searched += "".join(f"\n  variant {variant.label}" for variant in spec.variants)
    return f"{' or '.join(limits)} to {aims}.{searched}"
