"""TEMPORARY: the names that reloading.py still uses."""

from typing import Any

from aclmpi.app.serving.served_run import ServedRun
from aclmpi.models.intercepts import WithIntercepts


class Models(ServedRun):
    seat = ServedRun.client_model

    def model(self, method: str, number: int) -> Any:
        return self.load_model(method, number).for_all_clients()

    def outputs(self, *arguments: Any) -> Any:
        return self.inference.outputs(*arguments)

    def fingerprint(self, model: Any) -> Any:
        network = model.network if isinstance(model, WithIntercepts) else model
        return self.networks.fingerprint(network)
