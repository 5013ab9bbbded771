"""The stored warnings about a study's data, as each view of its result gives them."""

from sweeper.protocol.data_warnings import DataWarning
from sweeper.store.records import StudyRecord


def lines(study: StudyRecord) -> list[str]:
    """Returns them for this machine. One that holds for only some variants names each of those."""
    if not study.variants:
        return [warning.text for warning in _stored(study)]
    texts = {key: lines(study.of(key)) for key in study.variants}
    shown = []
    for key, variant in study.variants.items():
        for text in texts[key]:
            holds_for_all = all(text in others for others in texts.values())
            shown.append(text if holds_for_all else f"{variant['label']}: {text}")
    return list(dict.fromkeys(shown))


def public_lines(study: StudyRecord) -> list[str]:
    """Returns those of one variant, with nothing of a row and no path, for what may be published."""
    warnings = _stored(study)
    shown = list(dict.fromkeys(warning.public for warning in warnings if warning.public))
    if withheld := sum(warning.public is None for warning in warnings):
        shown.append(f"Warnings that may quote the data, and that only sweeper best shows: {withheld}.")
    return shown


def _stored(study: StudyRecord) -> list[DataWarning]:
    return [DataWarning.from_json(warning) for warning in study.data_warnings]
