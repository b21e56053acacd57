"""From a config to loaded data and models: all that can be refused is refused here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from aclmpi.app.console import Console
from aclmpi.app.running import private
from aclmpi.config import Config, ModelConfig
from aclmpi.config.defaults import with_defaults
from aclmpi.config.schema import PUBLIC_SOURCES
from aclmpi.data.features.backbone import Backbone
from aclmpi.data.features.encoding import Encoding
from aclmpi.data.federation import Federation
from aclmpi.data.loading import load_federation, read_new
from aclmpi.distributed.devices import claim_device, has_fast_bf16
from aclmpi.distributed.reducer import connect
from aclmpi.distributed.teams import Team
from aclmpi.distributed.world import World
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.data import ClientData
from aclmpi.engine.scheduling.workload import Workload
from aclmpi.engine.stepwise.warm_up import warm_up
from aclmpi.errors import InputError
from aclmpi.methods.checks import check_limits, check_methods, unread_settings
from aclmpi.methods.jobs import make_workload
from aclmpi.methods.privacy import check_private, check_private_model
from aclmpi.methods.registry import method_of
from aclmpi.models import assignment, build_model, is_built_in
from aclmpi.models.footprint import check_fits
from aclmpi.models.state import constants_of, load_constants, load_state, parameter_count, state_of
from aclmpi.planning.grouping.solvers import choose_solver
from aclmpi.planning.plan import Plan
from aclmpi.planning.statistics.clients import ClientStatistics
from aclmpi.planning.statistics.private import PrivateStatistics
from aclmpi.plugins import MAIN, Code, main_script
from aclmpi.privacy.sealing import Sealing
from aclmpi.storage.folder import RunFolder
from aclmpi.tasks.plugged import plugged_loss
from aclmpi.tasks.registry import check_task


class Setup(NamedTuple):
    """The parts of a run. A command hands each layer below those that it uses."""

    config: Config  # with its open keys filled in
    data: ClientData
    architectures: Architectures
    everyone: Team
    code: Code

    def record(self) -> dict[str, Any]:
        script = main_script() if _from_main(self.config) else None
        more = {
            "architectures": self.architectures.of_client.tolist(),
            "script": script and str(script),
        }
        more |= {"units": self.data.vault.units.tolist()} if self.data.vault else {}
        return self.data.federation.record() | more

    def statistics(self, say: Callable[[str], None]) -> ClientStatistics:
        config, data, architectures, everyone, code = self
        kind = partial(PrivateStatistics, data.vault) if data.vault else ClientStatistics
        return kind(
            config,
            data.federation,
            everyone.world,
            data.device,
            parameter_count(architectures.templates[0]),
            lambda rows: data.inputs(data.train, rows),
            partial(warm_up, architectures, data, everyone, config.train),
            say,
            code,
        )

    def workload(self, plans: dict[str, Plan]) -> Workload:
        federation, ranks = self.data.federation, self.everyone.world.size
        return make_workload(plans, self.config, self.architectures, federation, ranks)


class Request(NamedTuple):
    """What a command brings beside the config."""

    command: str = "run"
    folder: RunFolder | None = None  # which a private run needs for its ledger
    code: Code = Code()
    frame: Path | None = None  # this rank's copy of a DataFrame, to read as the data
    threads: int | None = None


@contextmanager
def prepare_run(
    config: Config, world: World, console: Console, request: Request | None = None
) -> Iterator[Setup]:
    """Collective."""
    request = request or Request()
    notes, code, vault = _checked(config, world, request), request.code, None
    with claim_device(world, config.train.device, request.threads) as device:
        config, federation, sealing = _loaded(config, world, device, request.frame)
        federation.notes += notes
        encoding, configs = federation.encoding, assignment.architectures(config)
        models = [_model(each, config, encoding, world, device, code) for each in configs]
        of_client, loss = assignment.assign(config, federation.names), None
        with world.agreement():
            if config.train.loss:
                loss = plugged_loss(config.train.loss, code, encoding.task, device)
        sizes = [f"{c.name}: {parameter_count(m):,}" for c, m in zip(configs, models, strict=True)]
        console.say(
            f"{config.data.source}: {len(federation.names):,} clients, "
            f"{federation.sizes.sum():,} training examples, {encoding.task.describe()}. "
            f"{', '.join(sizes)} parameters. "
            f"{world.size} rank{'s' * (world.size > 1)} on {device.type}."
        )
        for note in federation.notes:
            console.say(note)
        bf16 = config.train.precision == "bf16"
        if bf16 and not all(world.allgather(has_fast_bf16(device))):
            bf16 = False
            console.say("This hardware only emulates bf16, which is far slower, so fp32 is used.")
        if sealing:
            assert request.folder
            federation, vault = private.opened(
                sealing, config, request.folder, request.command, device
            )
        task, layout = federation.encoding.task, assignment.channels_last(config)
        data = ClientData(federation, task, device, layout, config.train.augment, loss, vault)
        architectures = Architectures(
            configs, models, of_client, device, config.seed, bf16, config.train.stack
        )
        reducer = connect(world, device)
        yield Setup(config, data, architectures, Team.of(reducer), code)
        reducer.close()


def _checked(config: Config, world: World, request: Request) -> list[str]:
    """Whatever needs no data. Returns notes."""
    check_task(config.data)
    check_methods(config)
    check_private(config)
    if config.privacy and not request.folder:
        raise InputError("This command times steps on the data itself. Remove 'privacy' for it.")
    if config.data.source in PUBLIC_SOURCES:
        check_limits(config, config.data.clients)
    if config.plan.solver == "mosek":
        world.on_root(partial(choose_solver, "mosek"))
    with world.agreement():
        for name in (*config.methods, config.plan.divergence):
            if ":" in name:
                request.code.find(name)
    notes = unread_settings(config)
    if _from_main(config) and not main_script():
        notes.append(
            "The model is defined in a notebook, or in a script without an if __name__ == "
            "'__main__', so only a program that defines it too can use this run. To use it "
            "anywhere, move the model to a module."
        )
    return notes


def _loaded(
    config: Config, world: World, device: torch.device, frame: Path | None
) -> tuple[Config, Federation, Sealing | None]:
    """The data, and the config with its open keys filled in to suit it."""
    source = config.data.model_copy(update={"path": frame}) if frame else config.data
    backbone = Backbone.for_config(config, world, device) if config.model.backbone else None
    sealing = private.sealed(config, source, world, backbone) if config.privacy else None
    if sealing:
        config = private.fill_private_defaults(config, federation := sealing.federation)
    else:
        fixed = config.train.placement == "fixed"
        federation = load_federation(source, config.seed, world, fixed, backbone)
        shape, task = federation.encoding.input_shape, federation.encoding.task
        config = with_defaults(config, shape, federation.label_counts, task.defaults)
    federation.encoding.task.check_train_config(config.train)
    check_limits(config, *federation.label_counts.shape)
    if backbone and backbone.framing:
        sized = config.data.model_copy(update={"image_size": backbone.framing.side})
        config = config.model_copy(update={"data": sized})
    if config.train.augment and len(federation.encoding.shape) == 1:
        raise InputError("train.augment changes images, and the inputs are vectors. Remove it.")
    if path := config.fed.alignment.path:
        read = partial(read_new, path, config.data, federation.encoding, False, backbone)
        federation.public = world.on_root(lambda: read().x)
    return config, federation, sealing


def _from_main(config: Config) -> bool:
    return any(each.name.startswith(f"{MAIN}:") for each in assignment.architectures(config))


def _model(
    architecture: ModelConfig,
    config: Config,
    encoding: Encoding,
    world: World,
    device: torch.device,
    code: Code,
) -> nn.Module:
    shape, task = encoding.input_shape, encoding.task
    methods = [method_of(name) for name in config.methods]
    batch = max(config.fed.batch if method.rounds else config.train.batch for method in methods)
    with world.agreement():
        model = build_model(
            architecture,
            shape,
            task.width,
            config.seed,
            world.is_root,
            encoding.text,
            task.output_rule,
            code,
        )
        try:
            for check in filter(None, (method.check_model for method in methods)):
                check(model, architecture, shape)
            if config.privacy:
                check_private_model(model, config, shape)
        except InputError as error:
            raise InputError(f"{architecture.name}: {error}") from None
        check_fits(model.to(device), architecture, shape, -(-batch // world.size))
    if not is_built_in(architecture):
        # Only rank 0 read the pretrained weights, and a user's function may use any randomness.
        state, constants = world.broadcast((state_of(model), constants_of(model)))
        load_state(model, state)
        load_constants(model, constants)
    return model
