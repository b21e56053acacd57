"""From a config to a bench: everything that can be refused is refused here, before any work."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from aclmpi.algorithms import check_limits, check_methods
from aclmpi.collaboration.solvers import choose_solver
from aclmpi.config import Config
from aclmpi.config.schema import PUBLIC_SOURCES
from aclmpi.console import Console
from aclmpi.data import load_federation
from aclmpi.defaults import suited
from aclmpi.models import build_model, is_built_in
from aclmpi.parallel.devices import claim_device, has_fast_bf16
from aclmpi.parallel.world import World
from aclmpi.training.bench import Bench
from aclmpi.training.cohort import parameter_count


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
        config, encoding = suited(config, federation), federation.encoding
        with world.agreement():
            shape, classes = encoding.input_shape, len(encoding.labels)
            model = build_model(config.model, shape, classes, config.seed, fetch=world.is_root)
        if not is_built_in(config.model):
            # Only rank 0 read the pretrained weights, and a user's function may use any randomness.
            model.load_state_dict(world.broadcast(model.state_dict()))
        bench = Bench(config, federation, model, world, device)

        console.say(
            f"{config.data.source}: {len(federation.names):,} clients, "
            f"{federation.sizes.sum():,} training examples, {classes} classes. "
            f"{config.model.name}: {parameter_count(model):,} parameters. "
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
