"""FedAvg in Flower's simulation runtime, with one Ray actor a core."""

import sys
from functools import cache

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from task import load

client_app, server_app = ClientApp(), ServerApp()


@cache
def network_of(folder: str) -> torch.nn.Module:
    torch.set_num_threads(1)
    return load(folder).model()


@client_app.train()
def train(message: Message, context: Context) -> Message:
    folder = message.content["config"]["folder"]
    network, (x, y) = network_of(folder), load(folder).client(context.node_config["partition-id"])
    network.load_state_dict(message.content["arrays"].to_torch_state_dict())
    fed = load(folder).fed
    optimizer = torch.optim.SGD(network.parameters(), fed["lr"], fed["momentum"])
    for rows in torch.randperm(len(y)).split(fed["batch"]):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, load(folder).settings["bf16"]):
            loss = torch.nn.functional.cross_entropy(network(x[rows]), y[rows])
        loss.backward()
        optimizer.step()
    reply = {
        "arrays": ArrayRecord(network.state_dict()),
        "metrics": MetricRecord({"num-examples": len(y)}),
    }
    return Message(RecordDict(reply), reply_to=message)


@server_app.main()
def serve(grid: Grid, context: Context) -> None:
    task = load(sys.argv[1])
    network, cohort = task.model(), task.cohort
    strategy = FedAvg(
        cohort / len(task.y), 0, min_train_nodes=cohort, min_available_nodes=len(task.y)
    )
    strategy.start(
        grid,
        ArrayRecord(network.state_dict()),
        task.fed["rounds"],
        train_config=ConfigRecord({"folder": sys.argv[1]}),
        evaluate_fn=lambda done, arrays: task.note(arrays.to_torch_state_dict()) if done else None,
    )
    task.report()


if __name__ == "__main__":
    import with_flower  # by name, so that Ray's actors import the app and keep its caches

    task = load(sys.argv[1])
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"num_cpus": task.settings["cores"]},
    }
    run_simulation(
        with_flower.server_app, with_flower.client_app, len(task.y), backend_config=backend
    )
