"""The CUDA path. Without a GPU, the meta device still shows that a step reads nothing back."""

import pytest
import torch
from reference import job, plain_training, trained
from support import (
    ACLMPI,
    bench_for,
    execute,
    largest_difference,
    read_json,
    save_config,
    write_leaf,
)

import aclmpi
from aclmpi.engine.data import Bench
from aclmpi.engine.stepwise import Wave

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("model", ["mlp", "mnist-cnn"])
def test_a_step_keeps_to_its_device_and_never_reads_a_value(model, monkeypatch):
    """Meta tensors have no values: reading one, or mixing in a host tensor, raises."""
    monkeypatch.setattr("aclmpi.engine.stacks.sgd", lambda *_, **__: None)  # no meta kernel
    monkeypatch.setattr(Bench, "autocast", lambda _: torch.enable_grad())
    config = {
        "data": {"source": "digits", "clients": 6, "crop": 6},
        "model": model,
        "train": {"weight_decay": "auto"},
    }
    with bench_for(config, "train.device=cpu") as host:
        bench = Bench(host.config, host.federation, host.models, host.world, torch.device("meta"))
        wave = Wave(bench, job(70, label_prior=True), [0, 1, 2])
        for step in (0, 1, 69):
            wave.step(step)
    assert wave.cohort.gradients.is_meta
    with pytest.raises(RuntimeError, match="meta"):
        wave.check(70)


@needs_gpu
def test_cuda_matches_the_cpu_without_synchronising(arrays):
    plain = plain_training(arrays, ["train.device=cpu"], 20)
    with bench_for(arrays, "train.device=cuda") as bench:
        for ours, theirs in zip(trained(bench, 20).cohort.models, plain, strict=True):
            torch.testing.assert_close(
                ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0, check_device=False
            )
        wave = Wave(bench, job(20), [0, 1, 2])
        wave.step(0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            wave.step(1)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@needs_gpu
@pytest.mark.parametrize("route", ["", "host"])
def test_two_ranks_on_gpus_match_one(arrays, route):
    config = save_config(arrays | {"methods": ["local", "aclmm", "auto"]})
    execute(ACLMPI, "run", config, "--out", "one")
    execute(ACLMPI, "run", config, "--out", "two", ranks=2, env={"ACLMPI_REDUCE": route})
    assert read_json("two/results.json")["environment"]["device"] != "cpu"
    assert largest_difference("one", "two") < 1e-4


@needs_gpu
@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_the_lstm_trains_under_cudnn_as_on_the_cpu():
    write_leaf("leaf", "sent140", users=2)
    config = {"data": {"source": "sent140", "path": "leaf"}, "model": "lstm", "methods": "local"}
    for device in ("cpu", "cuda"):
        aclmpi.run(config | {"train": {"steps": 10, "device": device}}, device)
    assert largest_difference("cpu", "cuda") < 1e-3
