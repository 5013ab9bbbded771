"""Has the untuned model sampled before a `grpo` study's first trial, and stops if there is nothing to learn from."""

import time

from sweeper.driver.kinds import ReadyVariant, Setup
from sweeper.driver.tools import run_tool
from sweeper.errors import InputError
from sweeper.launchers import devices
from sweeper.launchers.devices import Slot
from sweeper.protocol.messages import ScoringTask
from sweeper.protocol.probe import Probe, SampledAnswer
from sweeper.session.variants import WantedVariant
from sweeper.wording import Say, printable, score_text

_SHOWN_ANSWERS = 4
_SHOWN_CHARACTERS = 200
_TO_SKIP = "To train all the same, set sweep.generation.probe_prompts: 0."


def is_due(variant: ReadyVariant, wanted: WantedVariant) -> bool:
    spec = variant.spec
    has_begun = wanted.stored is not None and wanted.stored.baseline is not None
    is_asked_for = spec.train.task.learns_from_rewards and spec.sweep.generation.probe_prompts > 0
    return is_asked_for and not (has_begun or wanted.is_removed)


def run(setup: Setup, variant: str, say: Say) -> None:
    say("Sampling the untuned model, to see whether its answers give a signal.")
    task = ScoringTask(split="eval", probes=True)
    probe = Probe.from_details(run_tool(setup, variant, task, _free_slot(setup, say)).details or {})
    if probe.is_nearly_all_cut:
        raise InputError(_nearly_all_cut(probe))
    if not probe.groups_with_signal:
        raise InputError(_no_signal(probe))
    say(
        f"{probe.groups_with_signal} of {probe.groups} groups have answers with different rewards, and "
        f"{probe.cut_answers} of {len(probe.answers)} answers were cut off."
    )


def _free_slot(setup: Setup, say: Say) -> Slot:
    """Waits for devices that no other sweeper is using, as the first trial would."""
    has_told = False
    while True:
        for slot in (slot.alone() for slot in setup.slots):
            if (locks := devices.lock(slot)) is not None:
                devices.unlock(locks)
                return slot
        if not has_told:
            say(f"Waiting for {setup.slots[0].label}, which another sweeper is using.")
            has_told = True
        time.sleep(1)


def _nearly_all_cut(probe: Probe) -> str:
    lines = [
        f"Nothing can be learned: {probe.cut_answers} of the untuned model's {len(probe.answers)} answers were cut off "
        f"at {probe.max_new_tokens} tokens. No trial was started.",
        *_some_answers(probe),
        "  Raise sweep.generation.max_new_tokens, or ask for a short answer in the prompt. A model that never stops "
        "needs its chat template, or supervised tuning first.",
        f"  {_TO_SKIP}",
    ]
    return "\n".join(lines)


def _no_signal(probe: Probe) -> str:
    lines = [
        f"Nothing can be learned: in each of {probe.groups} groups, all of the untuned model's answers got the same "
        "reward, and GRPO learns only from their differences. No trial was started.",
        *(f"  {_about_reward(probe, name)}" for name in probe.answers[0].scores),
        *_some_answers(probe),
        f"  {_fix_for_no_signal(probe)}",
        f"  {_TO_SKIP}",
    ]
    return "\n".join(lines)


def _about_reward(probe: Probe, name: str) -> str:
    scores = {answer.scores[name] for answer in probe.answers}
    if scores == {None}:
        return f"{name} is None for every answer."
    if len(scores) == 1:
        return f"{name} is constant: {score_text(scores.pop())} for every answer."
    return f"{name} is not constant, but makes no difference to the sum within a group."


def _fix_for_no_signal(probe: Probe) -> str:
    if len({(answer.place, answer.text) for answer in probe.answers}) <= probe.groups:
        return f"Each group's answers are all the same text. Raise train.temperature, which was {probe.temperature:g}."
    return (
        "If these answers deserve different rewards, fix the reward. If all are wrong, add a reward for partial "
        "credit, or begin with supervised tuning (model.adapter). If all are right, take harder prompts."
    )


def _some_answers(probe: Probe) -> list[str]:
    """Returns lines with two answers of the first group, and two of the last."""
    half = _SHOWN_ANSWERS // 2
    return [_line_of(answer) for answer in [*probe.answers[:half], *probe.answers[half:][-half:]]]


def _line_of(answer: SampledAnswer) -> str:
    text = answer.text.strip()
    if len(text) > _SHOWN_CHARACTERS:
        half = _SHOWN_CHARACTERS // 2
        text = f"{text[:half]} [...] {text[-half:]}"
    return printable(f"    {answer.place}: {text!r}")
