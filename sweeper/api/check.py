"""`check`: validates a spec, without network or GPU."""

from sweeper.data.architectures import quantization_settings
from sweeper.data.models import at_hand
from sweeper.session.preflight import check_targets
from sweeper.spec.loading import Overrides, SpecSource, load_spec
from sweeper.spec.settings import Spec
from sweeper.spec.space import describe, space_size
from sweeper.store.database import choose_url


def check(source: SpecSource, overrides: Overrides = (), storage: str | None = None) -> Spec:
    spec = load_spec(source, overrides)
    choose_url(storage, spec.storage, spec.output_dir)
    if spec.model and (files := at_hand(spec.model)):
        quantization_settings(spec, files.config)
        check_targets(spec, None, files)
    return spec


def summary(spec: Spec) -> str:
    count = int(min(spec.sweep.trials, space_size(spec.search)))
    searched = "".join(f"\n  {name}: {describe(dimension)}" for name, dimension in spec.search.items())
    return f"{count} trial{'s' * (count > 1)} to {spec.sweep.direction} {spec.sweep.metric}.{searched}"
