"""From a config to a bench: everything that can be refused is refused here, before any work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from aclmpi.algorithms.checks import check_limits, check_methods
from aclmpi.collaboration.solvers import choose_solver
from aclmpi.config import Config, ModelConfig
from aclmpi.config.schema import PUBLIC_SOURCES
from aclmpi.console import Console
from aclmpi.data import load_federation, read_new
from aclmpi.data.encoding import Encoding
from aclmpi.defaults import suited
from aclmpi.errors import InputError
from aclmpi.models import build_model, is_built_in
from aclmpi.models.assignment import architectures
from aclmpi.models.layers import head_places, representation
from aclmpi.parallel.devices import claim_device, has_fast_bf16
from aclmpi.parallel.world import World
from aclmpi.training.bench import Bench
from aclmpi.training.cohort import parameter_count
from aclmpi.training.evaluation import in_batches


@contextmanager
def prepared(
    config: Config, world: World, console: Console, threads: int | None = None
) -> Iterator[Bench]:
    """Collective. The bench's config has its open keys filled in."""
    check_methods(config)
    if config.data.source in PUBLIC_SOURCES:
        check_limits(config, config.data.clients)
    if config.plan.solver == "mosek":
        world.on_root(partial(choose_solver, "mosek"))
    with claim_device(world, config.train.device, threads) as device:
        federation = load_federation(config.data, config.seed, world)
        check_limits(config, *federation.label_counts.shape)
        encoding = federation.encoding
        config = suited(config, encoding.input_shape, int(federation.sizes.sum()))
        if path := config.fed.alignment.path:
            public = world.on_root(lambda: read_new(path, config.data, encoding, False).x)
            federation = replace(federation, public=public)
        kinds = architectures(config)
        bench = Bench(
            config, federation, [_model(k, config, encoding, world) for k in kinds], world, device
        )
        sizes = [
            f"{k.name}: {parameter_count(m):,}" for k, m in zip(kinds, bench.models, strict=True)
        ]
        console.say(
            f"{config.data.source}: {len(federation.names):,} clients, "
            f"{federation.sizes.sum():,} training examples, {len(encoding.labels)} classes. "
            f"{', '.join(sizes)} parameters. "
            f"{world.size} rank{'s' * (world.size > 1)} on {device.type}."
        )
        for note in federation.notes:
            console.say(note)
        if bench.bf16 and not all(world.allgather(has_fast_bf16(device))):
            bench.bf16 = False
            console.say("This hardware only emulates bf16, which is far slower, so fp32 is used.")
        try:
            yield bench
        finally:
            bench.reducer.close()


def _model(kind: ModelConfig, config: Config, encoding: Encoding, world: World) -> nn.Module:
    shape, methods = encoding.input_shape, set(config.methods)
    with world.agreement():
        model = build_model(
            kind, shape, len(encoding.labels), config.seed, world.is_root, encoding.text
        )
        try:
            if methods & {"fedhenn", "fedhenn-hetero"}:
                zeros = torch.zeros(2, *shape)
                in_batches(
                    model, torch.arange(2), 1, lambda _: representation(model, zeros, kind.layer)
                )
            if "fedrep" in methods:
                head_places(model)
        except InputError as error:
            raise InputError(f"{kind.name}: {error}") from None
    if not is_built_in(kind):
        # Only rank 0 read the pretrained weights, and a user's function may use any randomness.
        model.load_state_dict(world.broadcast(model.state_dict()))
    return model
