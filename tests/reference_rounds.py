"""The round-based methods in plain PyTorch, one client after another. Only the draws are ours."""

import copy
import itertools

import numpy as np
import torch
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import parameters_to_vector, vector_to_parameters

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


def flat(model):
    return parameters_to_vector(model.parameters()).detach()


def with_parameters(model, vector):
    model = copy.deepcopy(model)
    vector_to_parameters(vector.clone(), model.parameters())
    return model


def batches(x, y, size, epochs, rng):
    for rows in epoch_batches(len(y), size, epochs, rng):
        yield x[rows[rows >= 0]], y[rows[rows >= 0]]


class Serial:
    def __init__(self, setup, partners=None):
        self.fed, self.sizes, self.partners = (
            setup.config.fed,
            setup.data.federation.sizes,
            partners,
        )
        self.x = setup.data.federation.encoding.prepare(
            torch.from_numpy(setup.data.federation.train.x)
        )
        split = self.sizes.tolist()
        self.data = list(zip(self.x.split(split), setup.data.train.y.split(split), strict=True))
        self.initial = [
            setup.architectures.templates[kind] for kind in setup.architectures.of_client
        ]
        sampler = ClientSampler(self.sizes, self.fed.share, 0)
        self.rounds = [(number, sampler.draw(number).tolist()) for number in range(self.fed.rounds)]

    def trained(self, start, client, number, penalty=None, phases=None, rng=None):
        model, fed, (x, y) = copy.deepcopy(start), self.fed, self.data[client]
        rng = rng or stream(0, "epochs", client, number)
        for epochs, part in phases or [(fed.epochs, slice(None))]:
            optimizer = self.optimizer(model[part], number)
            for step, rows in enumerate(epoch_batches(len(y), fed.batch, epochs, rng)):
                optimizer.zero_grad()
                loss = cross_entropy(model(x[rows[rows >= 0]]), y[rows[rows >= 0]])
                (loss + (penalty(model, client, step) if penalty else 0)).backward()
                if fed.clip:
                    torch.nn.utils.clip_grad_norm_(model[part].parameters(), fed.clip)
                optimizer.step()
        return model

    def optimizer(self, model, number):
        fed, lr = self.fed, self.fed.lr
        if fed.schedule == "cosine":
            lr *= np.cos(np.pi / 2 * number / fed.rounds) ** 2
        if fed.optimizer == "adamw":
            return torch.optim.AdamW(model.parameters(), lr, weight_decay=fed.weight_decay)
        return torch.optim.SGD(model.parameters(), lr, fed.momentum, weight_decay=fed.weight_decay)

    def mean(self, models, weights=None):
        weights = self.sizes if weights is None else weights
        mean, total = copy.deepcopy(next(iter(models.values()))), weights[list(models)].sum()
        mean.load_state_dict(
            {
                k: sum(weights[c] / total * m.state_dict()[k] for c, m in models.items())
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

    def fedavg_finetuned(self, epochs):
        (model,) = self.fedavg()
        phases = [(epochs, slice(None))]
        return [
            self.trained(model, c, self.fed.rounds, None, phases) for c in range(len(self.data))
        ]

    def fedadam(self, server_lr):
        model = self.initial[0]
        m, v = 0, 1e-3**2
        for number, drawn in self.rounds:
            mean = self.mean({c: self.trained(model, c, number) for c in drawn})
            change = flat(mean) - flat(model)
            m = 0.9 * m + 0.1 * change
            v = 0.99 * v + 0.01 * change**2
            model = with_parameters(mean, flat(model) + server_lr * m / (v.sqrt() + 1e-3))
        return [model]

    def scaffold(self, server_lr):
        """Option II, which presumes plain SGD."""
        model = self.initial[0]
        own = torch.zeros(len(self.sizes), len(flat(model)))
        for number, drawn in self.rounds:
            shared, found = own.mean(0), {}
            for c in drawn:

                def correction(m, *_, by=shared - own[c]):
                    return parameters_to_vector(m.parameters()) @ by

                found[c] = self.trained(model, c, number, correction)
                steps = self.fed.epochs * np.ceil(self.sizes[c] / self.fed.batch)
                own[c] += (flat(model) - flat(found[c])) / (steps * self.fed.lr) - shared
            mean = self.mean(found, np.ones(len(self.sizes)))
            model = with_parameters(mean, flat(model) + server_lr * (flat(mean) - flat(model)))
        return [model]

    def ditto(self, strength):
        model, personal = self.initial[0], {}
        for number, drawn in self.rounds:

            def pull(m, *_, anchor=flat(model)):  # noqa: B008
                return strength / 2 * (parameters_to_vector(m.parameters()) - anchor).square().sum()

            found = {}
            for c in drawn:
                rng = stream(0, "epochs", c, number)
                found[c] = self.trained(model, c, number, rng=rng)
                personal[c] = self.trained(personal.get(c, model), c, number, pull, rng=rng)
            model = self.mean(found)
        return [personal.get(c, model) for c in range(len(self.sizes))]

    def fedbn(self):
        """For a network whose second layer is its only BatchNorm."""

        def with_norm(client):
            return torch.nn.Sequential(model[0], norms[client], *model[2:])

        model = self.initial[0]
        norms = [model[1]] * len(self.sizes)
        for number, drawn in self.rounds:
            found = {c: self.trained(with_norm(c), c, number) for c in drawn}
            model = self.mean(found)
            for c in drawn:
                norms[c] = found[c][1]
        return [with_norm(c) for c in range(len(self.sizes))]

    def fedproto(self, strength):
        """Return each client's network without its head, and the prototypes by class."""
        prototypes = {}
        models = [copy.deepcopy(model) for model in self.initial]
        for number, drawn in self.rounds:
            seen = []
            for c in drawn:
                model, rng = models[c], stream(0, "epochs", c, number)
                optimizer = self.optimizer(model, number)
                for _ in range(self.fed.epochs):
                    last_epoch = []
                    for x, y in batches(*self.data[c], self.fed.batch, 1, rng):
                        features = model[:-1](x)
                        pairs = list(zip(y.tolist(), features.detach(), strict=True))
                        targets = torch.stack([prototypes.get(k, own) for k, own in pairs])
                        loss = cross_entropy(model[-1](features), y)
                        optimizer.zero_grad()
                        (loss + strength * mse_loss(features, targets)).backward()
                        optimizer.step()
                        last_epoch += pairs
                seen += last_epoch
            for k in {k for k, _ in seen}:
                prototypes[k] = torch.stack([own for label, own in seen if label == k]).mean(0)
        return [model[:-1] for model in models], prototypes

    def cfl(self, eps1, eps2, gamma):
        """With every client in every round, and a search through all ways to split a group."""
        groups, longest, changes = [(list(range(len(self.sizes))), self.initial[0])], 0, {}

        def highest_cosine(split):
            pairs = itertools.product(*split)
            return max(torch.cosine_similarity(changes[a], changes[b], 0) for a, b in pairs)

        for number, _ in self.rounds:
            for place, (members, model) in enumerate(list(groups)):
                if not changes or len(members) == 1:
                    continue
                total = sum(self.sizes[c] * changes[c] for c in members)
                mean_norm = total.norm() / self.sizes[members].sum()
                longest = max(longest, mean_norm)
                largest = max(changes[c].norm() for c in members)
                if mean_norm < eps1 * longest and largest > eps2 * longest:
                    splits = [
                        ([c for c in members if c not in side], list(side))
                        for count in range(1, len(members))
                        for side in itertools.combinations(members[1:], count)
                    ]
                    best = min(splits, key=highest_cosine)
                    if ((1 - highest_cosine(best)) / 2).sqrt() > gamma:
                        groups[place] = (best[0], model)
                        groups.append((best[1], model))
            for place, (members, model) in enumerate(groups):
                found = {c: self.trained(model, c, number) for c in members}
                changes |= {c: flat(found[c]) - flat(model) for c in members}
                groups[place] = (members, self.mean(found))
        return [model for _, model in sorted(groups, key=lambda group: group[0])]

    def fedavg_in_groups(self, groups):
        models = [self.initial[0]] * (max(groups) + 1)
        for number, drawn in self.rounds:
            for k in {groups[c] for c in drawn}:
                members = [c for c in drawn if groups[c] == k]
                models[k] = self.mean({c: self.trained(models[k], c, number) for c in members})
        return models
