"""Carries over what is GRPOTrainer's own in a TRL config: its rewards, its groups and its sampling."""

from typing import Annotated

from pydantic import Field

from sweeper.importers.config import Config, NonNegative
from sweeper.importers.draft import Draft
from sweeper.spec.values import Count, Number, Positive, Whole

# The reward functions that `trl grpo` knows by name.
_NAMED = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_MADE = "get_soft_overlong_punishment"
_MADE_FILE = "trl_rewards.py"
_MADE_SOURCE = f"""\
from trl.rewards import {_MADE}

overlong = {_MADE}(max_completion_len=1280, soft_punish_cache=256)  # as in `trl grpo`
"""
_LOSSES = ("dapo", "dr_grpo")
# With one update for each batch of answers, nothing is clipped. The others choose what generates, or what is logged.
HARMLESS = r"""
    | epsilon(_high)? | delta | use_vllm | vllm_.* | use_transformers_.* | transformers_continuous_batching_config
    | ds3_gather_for_generation | cache_implementation | num_generations_eval | num_completions_to_print
    | disable_dropout
"""
# The values at which these keys do what sweeper does.
NEUTRAL = {
    "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0, "num_iterations": 1, "scale_rewards": "group",
    "mask_truncated_completions": False, "importance_sampling_level": "token", "top_entropy_quantile": 1.0,
    "entropy_coef": 0.0, "use_bias_correction_kl": True, "multi_objective_aggregation": "sum_then_normalize",
    "cast_lm_head_to_fp32": False, "use_adaptive_entropy": False,
}  # fmt: skip


def carry(draft: Draft, config: Config) -> None:
    """The batch size, the method and the quantisation must be set first."""
    _rewards(draft, config)
    _groups(draft, config)
    _loss(draft, config)
    draft.set("train.temperature", config.get("temperature", Positive, 1.0))
    draft.set("sweep.generation", {"max_new_tokens": config.get("max_completion_length", Count, 512)})
    draft.set("model.chat_template_args", config.structure("chat_template_kwargs", dict))
    if longest := config.get("max_prompt_length", Count):
        draft.set("data.max_prompt_length", longest)
        draft.set("data.too_long", "drop", "a prompt that is cut would be another question")
    if draft.settings["model.quantization"] == "int8":
        raise config.cannot_train("load_in_8bit", "GRPO on int8 weights", "Use load_in_4bit.")


def _rewards(draft: Draft, config: Config) -> None:
    if config.has("reward_model_name_or_path"):
        fix = "Call the model in a function of your own, and name that in reward_funcs."
        raise config.cannot_train("reward_model_name_or_path", "a reward model", fix)
    functions = config.names("reward_funcs")
    if not functions:
        raise config.error("reward_funcs", "is missing. List the reward functions, as in [my_rewards.solved].")
    weights = config.structure("reward_weights", list[Number], [1.0] * len(functions))
    if len(weights) != len(functions):
        raise config.error("reward_weights", f"has {len(weights)} weights for {len(functions)} reward functions.")
    rewards: dict[str, float] = {}
    for number, (function, weight) in enumerate(zip(functions, weights, strict=True), 1):
        place = _place_of(draft, config, function)
        name = place.rpartition(":")[2]
        if name in (*rewards, "reward"):
            name += f"_{number}"
        draft.set(f"metrics.{name}", {"reward": place})
        rewards[name] = weight
    draft.set("train.rewards", rewards)


def _place_of(draft: Draft, config: Config, function: str) -> str:
    """Returns a reward function as a spec names it."""
    if function in _NAMED:
        return f"trl.rewards:{function}"
    if function == _MADE:
        draft.files[_MADE_FILE] = _MADE_SOURCE
        return f"{_MADE_FILE}:overlong"
    module, _, name = function.rpartition(".")
    if not module:
        known = ", ".join((*_NAMED, _MADE))
        raise config.error("reward_funcs", f"has {function}, which is none of {known}. Write your own as module.name.")
    file = config.path(f"{module.replace('.', '/')}.py")
    return f"{file}:{name}" if file.is_file() else f"{module}:{name}"


def _groups(draft: Draft, config: Config) -> None:
    """TRL's batch counts answers, and ours prompts."""
    group_size = config.get("num_generations", Annotated[Whole, Field(ge=2)], 8)
    answers = draft.batch_size
    remark = f"{draft.remarks['train.batch_size']} make {answers} answers, in groups of {group_size}"
    prompts, rest = divmod(answers, group_size)
    if rest:
        raise config.error(
            "num_generations",
            f"is {group_size}, which does not divide a step's {answers} answers. If the config ran on another number "
            f"of GPUs than {draft.gpus}, give --gpus N.",
        )
    draft.set("train.batch_size", prompts, remark)
    draft.set("train.group_size", group_size)


def _loss(draft: Draft, config: Config) -> None:
    loss = config.text("loss_type", "dapo")
    if loss not in _LOSSES:
        raise config.cannot_train("loss_type", f"the loss {loss}", f"For grpo it has {' and '.join(_LOSSES)}.")
    draft.set("train.grpo_loss", loss)
    beta = config.get("beta", NonNegative, 0.0)
    if beta and draft.settings["train.method"] == "full":
        raise config.cannot_train("beta", "a reference beside full fine-tuning", "Set use_peft: true, or beta: 0.")
    if beta:
        draft.set("train.beta", beta)
