"""The round-based methods in plain PyTorch, one client after another. Only the draws are ours."""

import copy

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from aclmpi.engine.rounds.epochs import epoch_batches
from aclmpi.engine.rounds.sampling import ClientSampler
from aclmpi.seeding import stream


def centred_kernel(z, kernel="linear"):
    distances = (z[:, None] - z).square().sum(2)
    gram = z @ z.T if kernel == "linear" else torch.exp(-distances / (2 * distances.mean()))
    centring = torch.eye(len(z)) - 1 / len(z)
    gram = centring @ gram @ centring
    return gram / gram.norm()


def plain_cka(z, targets, weights, kernel="linear"):
    target = sum(w * centred_kernel(t, kernel) for t, w in zip(targets, weights, strict=True))
    return (centred_kernel(z, kernel) * target).sum() / target.norm()


class Serial:
    def __init__(self, setup, partners=None):
        self.fed, self.sizes, self.partners = (
            setup.config.fed,
            setup.data.federation.sizes,
            partners,
        )
        self.x = setup.data.federation.encoding.prepare(setup.data.train.x)
        split = self.sizes.tolist()
        self.data = list(zip(self.x.split(split), setup.data.train.y.split(split), strict=True))
        self.initial = [
            setup.architectures.templates[kind] for kind in setup.architectures.of_client
        ]
        sampler = ClientSampler(self.sizes, self.fed.share, 0)
        self.rounds = [(number, sampler.draw(number).tolist()) for number in range(self.fed.rounds)]

    def trained(self, start, client, number, penalty=None, phases=None):
        model, fed, (x, y) = copy.deepcopy(start), self.fed, self.data[client]
        rng = stream(0, "epochs", client, number)
        for epochs, part in phases or [(fed.epochs, slice(None))]:
            optimizer = torch.optim.SGD(
                model[part].parameters(), fed.lr, fed.momentum, weight_decay=fed.weight_decay
            )
            for step, rows in enumerate(epoch_batches(len(y), fed.batch, epochs, rng)):
                optimizer.zero_grad()
                loss = cross_entropy(model(x[rows[rows >= 0]]), y[rows[rows >= 0]])
                (loss + (penalty(model, client, step) if penalty else 0)).backward()
                optimizer.step()
        return model

    def mean(self, models):
        mean, total = copy.deepcopy(next(iter(models.values()))), self.sizes[list(models)].sum()
        mean.load_state_dict(
            {
                k: sum(self.sizes[c] / total * m.state_dict()[k] for c, m in models.items())
                for k in mean.state_dict()
            }
        )
        return mean

    def aligning(self, number, teachers, weights_of):
        """The whole training set is the alignment set, and every step sees all of it."""
        targets, config = (
            [teacher[:-1](self.x).detach() for teacher in teachers],
            self.fed.alignment,
        )
        eta = config.eta * np.sqrt(number + 1)
        return lambda m, c, _: (
            eta * (1 - plain_cka(m[:-1](self.x), targets, weights_of(c), config.kernel))
        )

    def fedavg(self, penalty_for=lambda number, model: None):
        model, self.latest = self.initial[0], {}
        for number, drawn in self.rounds:
            found = {c: self.trained(model, c, number, penalty_for(number, model)) for c in drawn}
            model, self.latest = self.mean(found), self.latest | found
        return [model]

    def fedprox(self):
        def proximal(_, anchor):
            fixed = [p.detach() for p in anchor.parameters()]
            return lambda m, *_: (
                self.fed.mu
                / 2
                * sum((p - q).square().sum() for p, q in zip(m.parameters(), fixed, strict=True))
            )

        return self.fedavg(proximal)

    def fedhenn(self):
        (model,) = self.fedavg(lambda number, model: self.aligning(number, [model], lambda _: [1]))
        return [self.latest.get(client, model) for client in range(len(self.sizes))]

    def fedrep(self):
        body, heads = self.initial[0][:-1], [self.initial[0][-1]] * len(self.sizes)
        phases = [(self.fed.epochs, slice(-1, None)), (self.fed.body_epochs, slice(-1))]
        for number, drawn in self.rounds:
            found = {
                c: self.trained(torch.nn.Sequential(*body, heads[c]), c, number, None, phases)
                for c in drawn
            }
            body, heads = (
                self.mean(found)[:-1],
                [found[c][-1] if c in found else h for c, h in enumerate(heads)],
            )
        return [torch.nn.Sequential(*body, head) for head in heads]

    def fedhenn_hetero(self):
        models = list(self.initial)
        rows = np.tile(self.sizes, (len(models), 1)) if self.partners is None else self.partners
        for number, drawn in self.rounds:
            penalty = self.aligning(
                number, [models[c] for c in drawn], lambda c, d=drawn: rows[c, d]
            )
            for client in drawn:
                models[client] = self.trained(models[client], client, number, penalty)
        return models

    def ifca(self, count):
        def loss(model, client):
            return cross_entropy(model(self.data[client][0]), self.data[client][1]).item()

        def choice(client):
            return int(np.argmin([loss(model, client) for model in models]))

        models, client, clients = [], self.sizes.argmax(), range(len(self.sizes))
        for k in range(count):
            epochs = int(np.ceil(50 / np.ceil(self.sizes[client] / self.fed.batch)))
            models.append(
                self.trained(
                    self.initial[0], client, self.fed.rounds + k, None, [(epochs, slice(None))]
                )
            )
            client = max(clients, key=lambda c: min(loss(model, c) for model in models))
        for number, drawn in self.rounds:
            choices = {client: choice(client) for client in drawn}
            for k in set(choices.values()):
                models[k] = self.mean(
                    {c: self.trained(models[k], c, number) for c in drawn if choices[c] == k}
                )
        return [models[k] for k in dict.fromkeys(map(choice, clients))]
