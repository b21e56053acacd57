"""Frozen features: what they score, and what they cost.

    python benchmarks/backbones.py accuracy [--seeds 3]
    python benchmarks/backbones.py text SENT140_FOLDER
    python benchmarks/backbones.py speed [--images 1000] [--turns 3]

`speed` times jobs with an empty cache, and a loop over the same number of images in plain timm.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import timm
import torch
from harness import CONFIGS, command, mean_and_spread, run, table

from aclmpi.data.home import data_home

SENTENCES = "hf:sentence-transformers/all-MiniLM-L6-v2"


def compare(configs: dict[str, tuple], seeds: int) -> None:
    methods = ("centralized", "auto")

    def row(name: str) -> list[str]:
        found = [
            run(*configs[name], f"seed={seed}", "methods=centralized,auto")["methods"]
            for seed in range(seeds)
        ]
        return [name, *(mean_and_spread([f[m]["accuracy"] for f in found]) for m in methods)]

    table(["Inputs", *methods], map(row, configs))


def plain_loop(images: int) -> float:
    torch.set_num_threads(1)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    settings = timm.data.resolve_model_data_config(network) | {"input_size": (3, 128, 128)}
    transform = timm.data.create_transform(**settings)
    began = time.perf_counter()
    with torch.no_grad():
        for batch in torch.rand(images, 3, 32, 32).split(32):
            network(transform(batch))
    return time.perf_counter() - began


def speed(images: int, turns: int) -> None:
    keys = [f"data.samples={images - 20}", "data.test_samples=1", "methods=local", "train.steps=1"]
    job = ["run", CONFIGS / "cifar10-backbone.yaml", f"data.path={data_home()}", *keys]

    def features(ranks: int, home: str) -> float:
        notes = command(ranks, *job, variables={"ACLMPI_DATA": home})[0]["notes"]
        return float(re.findall(r"already known, in ([\d.]+) s", " ".join(notes))[0])

    times: dict[str, list[float]] = {}
    for _ in range(turns):
        with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
            turn = {"Plain loop": plain_loop(images), "1 rank": features(1, one)}
            turn |= {"2 ranks": features(2, other), "1 rank, again": features(1, other)}
        for name, seconds in turn.items():
            times.setdefault(name, []).append(seconds)
    means = {name: statistics.mean(found) for name, found in times.items()}
    table(
        ["Features", "Seconds", "Range", "Against the loop"],
        (
            [name, f"{t:.1f}", f"{min(times[name]):.1f}–{max(times[name]):.1f}", f"{ratio:.2f}"]
            for name, t in means.items()
            for ratio in [t / means["Plain loop"]]
        ),
    )
    print(f"Efficiency on 2 ranks: {means['1 rank'] / means['2 ranks'] / 2:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=["accuracy", "text", "speed"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    if args.what == "speed":
        speed(args.images, args.turns)
    elif args.what == "accuracy":
        compare({"ResNet-18 features": ("cifar10-backbone",)}, args.seeds)
    else:
        tweets = {"data": {"source": "sent140", "path": os.fspath(args.folder), "clients": 906}}
        sentences = tweets, f"model.backbone={SENTENCES}"
        compare({"Bag of words": (tweets,), "Sentences": sentences}, args.seeds)
