"""What only a GPU would run, as far as the CPU can tell: the arguments that the libraries get."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from sweeper.data.tokens.token_files import Tokens
from sweeper.spec import load_spec
from sweeper.spec.trial import TrialSettings
from tests.support import tiny


def settings_for(models, **sections):
    return TrialSettings.of(load_spec(tiny.spec_for(models("mistral"), __file__, **sections)), {})


@pytest.mark.parametrize(("offloads", "backend"), [(False, "nccl"), (True, "cuda:nccl,cpu:gloo")])
def test_the_process_group_can_reduce_what_is_offloaded_and_outwaits_a_slow_save(monkeypatch, offloads, backend):
    import torch

    from sweeper.training.ranks import Ranks

    calls = []
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *given, **more: calls.append((given, more)))
    Ranks("cuda", 2, True, offloads)
    ((given, more),) = calls
    assert given == (backend,) and more["timeout"].total_seconds() > 3600 and more["device_id"].index == 1


def test_an_adapter_is_read_into_host_memory_on_resuming(tmp_path, monkeypatch):
    import peft
    import torch

    from sweeper.training.modeling import saving

    saved, model = (
        peft.get_peft_model(tiny.in_memory("llama"), peft.LoraConfig(init_lora_weights=x)) for x in (False, True)
    )
    saved.save_pretrained(tmp_path)
    monkeypatch.setattr(peft.peft_model, "infer_device", lambda: "cuda")  # as on a GPU; reading onto it fails here
    saving.load_adapter(model, tmp_path)
    assert all(torch.equal(one, other) for one, other in zip(saved.parameters(), model.parameters(), strict=True))


def test_layers_are_spread_over_the_gpus_within_the_cap(models, monkeypatch):
    import torch

    from sweeper.training.modeling import loading

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    settings = settings_for(models, resources={"strategy": "layers", "max_memory": "1GiB"})
    assert loading.placement(settings, torch.device("cuda")) == {
        "device_map": "auto",
        "max_memory": {0: 2**30, 1: 2**30},
    }


def test_under_fsdp_only_the_first_rank_reads_the_weights(models):
    from pathlib import Path

    import torch

    from sweeper.training.modeling import loading

    settings = settings_for(models, train={"method": "full"}, resources=tiny.on_ranks(2, strategy="fsdp"))
    first, second = (
        loading.load_base(settings, Path(models("mistral")), [], SimpleNamespace(rank=rank, device=torch.device("cpu")))
        for rank in (0, 1)
    )
    assert not any(weight.is_meta for weight in first.parameters())
    assert all(weight.is_meta for weight in second.parameters())
    assert all(torch.equal(*pair) for pair in zip(first.buffers(), second.buffers(), strict=True))
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_padded_batch_reaches_the_kernel_without_a_mask_and_an_old_card_without_shared_keys(monkeypatch):
    import torch

    from sweeper.training.batching.collator import Collator
    from sweeper.training.kernels import attention
    from sweeper.training.objectives import sft

    attention.take_over_sdpa()
    model, calls, kernel = tiny.in_memory("llama"), [], torch.nn.functional.scaled_dot_product_attention
    examples = [Tokens(np.arange(3, 3 + size), np.arange(size) > 0, 1) for size in (9, 4)]

    def losses(rows):
        return sft.losses(model, model.lm_head, Collator(0, torch.device("cpu"))(rows))

    def spy(query, key, value, **options):
        calls.append((options["attn_mask"], key.shape[1], options.get("enable_gqa", False)))
        return kernel(query, key, value, **options)

    alone = torch.cat([losses([example]) for example in examples])
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    torch.testing.assert_close(losses(examples), alone)
    monkeypatch.setattr(attention, "_groups_heads_quickly", lambda value: False)
    torch.testing.assert_close(losses(examples), alone)
    assert calls == [(None, 2, True)] * 2 + [(None, 4, False)] * 2


def test_a_slow_checkpoint_is_written_seldom_enough_to_take_a_twentieth_of_the_time():
    from sweeper.training.checkpoint import checkpoint_interval

    assert [checkpoint_interval(600, 10), checkpoint_interval(600, 300), checkpoint_interval(1, 2)] == [600, 5700, 1]


@pytest.mark.integration
def test_in_a_cluster_a_rank_outlives_a_warning_but_not_its_launchers_sigterm():
    code = """
import signal
from sweeper.training.__main__ import _exit_with_launcher
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print(flush=True)
_exit_with_launcher(True)"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as rank:
        try:
            rank.stdout.readline()
            subprocess.run(["sh", "-c", f"kill -TERM {rank.pid}"], check=True)
            with pytest.raises(subprocess.TimeoutExpired):
                rank.wait(0.7)
            os.kill(rank.pid, signal.SIGTERM)
            assert rank.wait(20) == 1
        finally:
            rank.kill()
