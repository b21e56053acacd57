"""From a config to loaded data and models: all that can be refused is refused here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from aclmpi.app.console import Console
from aclmpi.config import Config, ModelConfig
from aclmpi.config.defaults import suited
from aclmpi.config.schema import PUBLIC_SOURCES
from aclmpi.data import load_federation, read_new
from aclmpi.data.encoding import Encoding
from aclmpi.distributed.devices import claim_device, has_fast_bf16
from aclmpi.distributed.reducer import connect
from aclmpi.distributed.teams import Team
from aclmpi.distributed.world import World
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.data import ClientData
from aclmpi.engine.warm_up import warm_up
from aclmpi.engine.workload import Workload
from aclmpi.errors import InputError
from aclmpi.methods.checks import check_limits, check_methods
from aclmpi.methods.jobs import make_workload
from aclmpi.methods.registry import METHODS
from aclmpi.models import assignment, build_model, is_built_in
from aclmpi.models.state import parameter_count
from aclmpi.planning.plan import Plan
from aclmpi.planning.solvers import choose_solver
from aclmpi.planning.statistics import ClientStatistics
from aclmpi.tasks.task import task_of


class Setup(NamedTuple):
    """The parts of a run. A command hands each layer below those that it uses."""

    config: Config  # with its open keys filled in
    data: ClientData
    architectures: Architectures
    everyone: Team

    def record(self) -> dict[str, Any]:
        assigned = self.architectures.of_client.tolist()
        return self.data.federation.record() | {"architectures": assigned}

    def statistics(self, say: Callable[[str], None]) -> ClientStatistics:
        config, data, architectures, everyone = self
        return ClientStatistics(
            config,
            data.federation,
            everyone.world,
            data.device,
            parameter_count(architectures.templates[0]),
            lambda rows: data.inputs(data.train, rows),
            partial(warm_up, architectures, data, everyone, config.train),
            say,
        )

    def workload(self, plans: dict[str, Plan]) -> Workload:
        federation, ranks = self.data.federation, self.everyone.world.size
        return make_workload(plans, self.config, self.architectures, federation, ranks)


@contextmanager
def prepared(
    config: Config, world: World, console: Console, threads: int | None = None
) -> Iterator[Setup]:
    """Collective."""
    check_methods(config)
    if config.data.source in PUBLIC_SOURCES:
        check_limits(config, config.data.clients)
    if config.plan.solver == "mosek":
        world.on_root(partial(choose_solver, "mosek"))
    with claim_device(world, config.train.device, threads) as device:
        fixed = config.train.placement == "fixed"
        federation = load_federation(config.data, config.seed, world, fixed)
        check_limits(config, *federation.label_counts.shape)
        encoding, task = federation.encoding, task_of(federation.encoding)
        config = suited(config, encoding.input_shape, federation.label_counts, task.name)
        if config.train.augment and len(encoding.shape) == 1:
            raise InputError("train.augment changes images, and the inputs are vectors. Remove it.")
        if path := config.fed.alignment.path:
            federation.public = world.on_root(
                lambda: read_new(path, config.data, encoding, False).x
            )
        configs = assignment.architectures(config)
        models = [_model(each, config, encoding, task.width, world).to(device) for each in configs]
        of_client = assignment.assign(config, federation.names)
        sizes = [f"{c.name}: {parameter_count(m):,}" for c, m in zip(configs, models, strict=True)]
        console.say(
            f"{config.data.source}: {len(federation.names):,} clients, "
            f"{federation.sizes.sum():,} training examples, {task.describe()}. "
            f"{', '.join(sizes)} parameters. "
            f"{world.size} rank{'s' * (world.size > 1)} on {device.type}."
        )
        for note in federation.notes:
            console.say(note)
        bf16 = config.train.precision == "bf16"
        if bf16 and not all(world.allgather(has_fast_bf16(device))):
            bf16 = False
            console.say("This hardware only emulates bf16, which is far slower, so fp32 is used.")
        data = ClientData(
            federation, task, device, assignment.channels_last(config), config.train.augment
        )
        architectures = Architectures(
            configs, models, of_client, device, config.seed, bf16, config.train.stack
        )
        reducer = connect(world, device)
        try:
            yield Setup(config, data, architectures, Team.of(reducer))
        finally:
            reducer.close()


def _model(
    architecture: ModelConfig, config: Config, encoding: Encoding, width: int, world: World
) -> nn.Module:
    shape = encoding.input_shape
    with world.agreement():
        model = build_model(architecture, shape, width, config.seed, world.is_root, encoding.text)
        try:
            for check in filter(None, (METHODS[name].check_model for name in config.methods)):
                check(model, architecture, shape)
        except InputError as error:
            raise InputError(f"{architecture.name}: {error}") from None
    if not is_built_in(architecture):
        # Only rank 0 read the pretrained weights, and a user's function may use any randomness.
        model.load_state_dict(world.broadcast(model.state_dict()))
    return model
