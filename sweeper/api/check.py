"""`check`: validates a spec, without network or GPU."""

import math

from sweeper.data import adapters
from sweeper.data.architectures import check_objective, quantization_settings
from sweeper.data.models import at_hand
from sweeper.session import metrics
from sweeper.session.preflight import check_targets
from sweeper.spec.loading import Overrides, SpecSource, load_with_folder
from sweeper.spec.settings import Spec
from sweeper.spec.space import describe
from sweeper.store.database import choose_url


def check(source: SpecSource, overrides: Overrides = (), storage: str | None = None) -> Spec:
    spec, workdir = load_with_folder(source, overrides)
    metrics.tried(spec, workdir, [], {}, print)
    choose_url(storage, spec.storage, spec.output_dir)
    if spec.model and spec.model.adapter and spec.model.adapter.startswith("/"):
        adapters.locate(spec.model.adapter)
    if spec.model and (files := at_hand(spec.model)):
        check_objective(spec, files.config)
        quantization_settings(spec, files.config)
        check_targets(spec, None, files)
    return spec


def summary(spec: Spec) -> str:
    count, budget = spec.most_trials, spec.sweep.budget
    limits = [f"{int(count)} trial{'s' * (count > 1)}"] if count < math.inf else []
    if budget is not None:
        limits.append(
            f"{budget} of device time" if isinstance(budget, str) else f"{budget:g} full trials' worth of training"
        )
    searched = "".join(f"\n  {name}: {describe(dimension)}" for name, dimension in spec.search.items())
    return f"{' or '.join(limits)} to {spec.sweep.direction} {spec.sweep.metric}.{searched}"
