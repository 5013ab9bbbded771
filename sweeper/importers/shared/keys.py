"""The keys of transformers' `TrainingArguments`, and of the tools around it, that are dropped without a word."""

# Keys that change no weights: logging, saving, publishing, credentials, evaluation, speed and memory.
HARMLESS = r"""
    (logging|log|save|hub|push_to_hub|wandb|mlflow|comet|swanlab|trackio|ddp|ray|torch_compile|liger|profiler)(_.*)?
    | .*_(api_key|secret|password) | (hf|hf_hub|ms_hub|om_hub|auth|use_auth|hf_use_auth)_token | token
    | use_(wandb|mlflow|comet|swanlab|tensorboard|ray|cpu|cache|liger_kernel) | report_to | run_name | project
    | (overwrite_)?output_dir | cache_dir | disable_tqdm | debug | local_rank | skip_memory_metrics | include_.*
    | do_(train|eval|predict) | (eval|evaluation)_strategy | (per_device_)?eval_batch_size | .*_full_eval
    | eval_(steps|delay|on_start|accumulation_steps|packing|do_concat_batches|use_gather_object)
    | batch_eval_metrics | prediction_loss_only | metric_for_best_model | greater_is_better | load_best_model_at_end
    | (gradient|activation)_checkpointing(_kwargs)? | activation_offloading | torch_empty_cache_steps | tf32
    | dataloader_(?!drop_last).* | dataset_num_proc | remove_unused_columns | low_cpu_mem_usage | full_determinism
    | pad_to_multiple_of | padding_free | pad_token | precompute_ref_.* | bnb_4bit_quant_storage
"""
# The values at which these keys do what sweeper does.
NEUTRAL = {
    "adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8, "label_smoothing_factor": 0,
    "average_tokens_across_devices": True, "train_sampling_strategy": "random", "group_by_length": False,
    "dataloader_drop_last": False, "auto_find_batch_size": False, "resume_from_checkpoint": False,
    "streaming": False,
}  # fmt: skip
