"""The stored warnings about a study's data, as each view of its result gives them."""

from sweeper.store.records import StudyRecord, VariantRecord


def lines(study: StudyRecord) -> list[str]:
    """Returns the warnings in full, for this machine. One that holds for only some variants names each of those."""
    texts = {variant.key: [warning.text for warning in variant.data_warnings] for variant in study.variants}
    shown = []
    for variant in study.variants:
        for text in texts[variant.key]:
            if all(text in others for others in texts.values()):
                shown.append(text)
            else:
                shown.append(f"{variant.label}: {text}")
    return list(dict.fromkeys(shown))


def public_lines(variant: VariantRecord) -> list[str]:
    """Returns one variant's warnings with nothing of a row and no path, for what may be published."""
    warnings = variant.data_warnings
    shown = list(dict.fromkeys(warning.public for warning in warnings if warning.public))
    if withheld := sum(warning.public is None for warning in warnings):
        shown.append(f"Warnings that may quote the data, and that only sweeper best shows: {withheld}.")
    return shown
