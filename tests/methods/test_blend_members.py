"""The seam of the blend's members, and the linear member as work for the loop."""

import itertools
import math
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from outcomes import FEATURES, config_for, held_out, sites
from planted import costs_of
from support import ACLMPI, Killed, execute, largest_difference, read_json, save_config

import aclmpi
from aclmpi.app.cli import main
from aclmpi.engine.jobs import Job, Output
from aclmpi.engine.kind import SHARED, Demands, WorkKind
from aclmpi.methods.partial import linear_kind, prior_search
from aclmpi.methods.partial.linear_work import STEPS, LinearWork
from aclmpi.methods.partial.member import FOLDS, BlendMember, Predictor, TrainedMember
from aclmpi.methods.partial.prior_search import PriorSearch
from aclmpi.methods.partial.registry import MEMBERS
from aclmpi.models.personal import Personal
from aclmpi.planning.plan import weights_by_size

BRIEF = {"steps": 2, "checkpoint_seconds": 0}


def kill_linear_member(config, step):
    """Run, or resume, until the linear member is about to take this step."""
    real_step = LinearWork.step

    def step_or_die(work, number):
        if number == step:
            raise Killed
        real_step(work, number)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(LinearWork, "step", step_or_die)
        aclmpi.run(config, "r", resume=True)
    newest = max(Path("r/checkpoints").glob("0*"))
    assert read_json(newest, "manifest.json")["state"]["running"]["auto-linear"] == [[SHARED, step]]


def test_a_killed_search_for_priors_goes_on_to_the_same_blend():
    frame = sites("regression", rows=40, shifts=[-2, 2, -2, 2])
    config = config_for(frame, "regression", methods="auto", train=BRIEF)
    whole = aclmpi.run(config, "whole")["methods"]["auto"]
    assert whole["blend"]["priors"] != vars(prior_search.START)

    for step in (1, 3, 6, STEPS - 1):
        kill_linear_member(config, step)
    assert aclmpi.run(config, "r", resume=True)["methods"]["auto"]["blend"] == whole["blend"]
    assert largest_difference("whole", "r") == 0


def test_the_search_goes_on_with_more_ranks_than_clients():
    config = config_for(sites("regression", [1, 1], 60), "regression", methods="auto", train=BRIEF)
    aclmpi.run(config, "whole")
    kill_linear_member(config, 2)
    done = execute(ACLMPI, "run", save_config(config), "--out", "r", "--resume", ranks=3)
    assert "2 of auto-linear" in done.stdout
    assert largest_difference("whole", "r") < 1e-3


@pytest.mark.parametrize("client_slopes", [True, False])
def test_the_search_reaches_any_best_priors_within_its_steps(client_slopes):
    limit = prior_search.MAX_MOVES
    for moves in itertools.product([-limit - 2, -2, 0, 1, limit + 2], repeat=3):
        wanted = dict(zip(prior_search.ORDER, moves, strict=True))
        if not client_slopes:
            del wanted["slopes"]

        def moves_to(priors, names=wanted):
            start = prior_search.START
            return np.log([getattr(priors, n) / getattr(start, n) for n in names]) / math.log(3)

        def loss(priors, wanted=wanted):
            return np.abs(moves_to(priors) - list(wanted.values())).sum()

        search = PriorSearch.begin(client_slopes=client_slopes)
        for _ in range(prior_search.MAX_TRIALS):
            if not search.finished:
                pays = loss(search.proposal()) < loss(search.best)
                search = search.after_success() if pays else search.after_failure()
        assert search.finished
        assert math.isfinite(search.best.slopes) == client_slopes
        expected = np.clip(list(wanted.values()), -limit, limit)
        np.testing.assert_allclose(moves_to(search.best), expected, atol=1e-9)


def test_plan_counts_the_linear_members_passes(monkeypatch):
    # A pass over the rows then takes a second for each.
    monkeypatch.setattr("aclmpi.app.estimating.estimate.measure", costs_of)
    config = save_config(config_for(sites("regression", rows=40), "regression", methods="auto"))
    seconds = []
    for passes in (100, 300):
        monkeypatch.setattr(linear_kind, "USUAL_PASSES", passes)
        assert main(["plan", config, "--out", str(passes)]) == 0
        seconds.append(read_json(str(passes), "results.json")["estimate"]["as_launched"]["seconds"])
    rows = np.sum(read_json("100/run.json")["label_counts"])
    assert seconds[1] - seconds[0] == pytest.approx(200 * rows, rel=0.01)


# A member as a newcomer to this code would write it: one split of the last input, at 0.


class Stump(Personal):
    def __init__(self, shape):
        super().__init__(shape.groups)
        self.register_buffer("leaves", torch.zeros(2))
        self.own_level = torch.nn.Parameter(torch.zeros(self.client_count, 1))

    def forward(self, x, clients, draws=None):
        return torch.where(x[:, -1:] > 0, self.leaves[1], self.leaves[0]) + self.own_level[clients]


class StumpWork:
    """For one rank. A step fits the leaves without one fold."""

    clients = np.zeros(0, np.int64)
    examples = 0

    def __init__(self, job, data):
        self.job = job
        self.data = data
        self.leaves = torch.zeros(FOLDS, 2)

    def step(self, step):
        train = self.data.train
        kept = torch.from_numpy(self.data.federation.train.folds % FOLDS != step)
        above = self.data.inputs(train, torch.arange(len(train.y)))[:, -1] > 0
        self.leaves[step] = torch.stack([train.y[kept & side].mean() for side in (~above, above)])

    def settle(self, done):
        return np.zeros(self.job.curve_points)

    def outputs(self):
        return [Output(groups=self.job.groups, model_of=None, unused={0: {"leaves": self.leaves}})]

    def snapshots(self):
        yield SHARED, {"leaves": self.leaves}

    def restore(self, snapshots):
        self.leaves = snapshots[SHARED]["leaves"]

    def model_bytes(self):
        return self.leaves.nbytes


class StumpFitting(WorkKind):
    serves_clients = False
    reports_loss = False

    def create_work(self, job, context):
        return StumpWork(job, context.data)

    def step_seconds(self, assignment, cost_model):
        return 0.0

    def model_bytes(self, assignment, cost_model):
        return 0

    def demands(self, assignment, cost_model):
        return Demands(examples=np.zeros(1), memory_bytes=np.zeros(1), files=[])


class StumpMember(BlendMember):
    def make_job(self, request, architectures):
        groups = request.shape.groups
        job = Job(
            name=request.name,
            kind=StumpFitting(),
            groups=groups,
            weights=weights_by_size(0 * groups, request.federation.sizes),
            steps=FOLDS,
            lr=0.0,
            part_of=request.method,
        )
        return job, architectures

    def load_trained(self, models, shape, rows):
        leaves = models[0]["leaves"]
        stump = Stump(shape)
        stump.leaves.copy_(leaves.mean(0))
        sides = (rows.rows.x[:, -1] > 0).astype(int)
        out_of_fold = leaves.numpy()[rows.rows.folds % FOLDS, sides, None]
        predictor = Predictor(
            name="stump", parts=[stump], out_of_fold=out_of_fold, prior_precision={"own_level": 1.0}
        )
        return TrainedMember(predictors=[predictor])

    def rebuild(self, tensors, shape):
        return Stump(shape) if "leaves" in tensors else None


def test_a_new_member_is_one_line_of_the_registry_and_is_trained_served_and_exported(monkeypatch):
    def with_jump(frame):
        last = np.tile([-3, -0.3, 0.3, 3], len(frame) // 4)
        return frame.assign(x5=last, y=100 + 40 * np.sign(last) + frame.y / 20)

    # Trees would find the jump too. The last goes first, so that they come back in their order.
    for key in ("curves", "trees"):
        monkeypatch.delitem(MEMBERS, key)
    frame = with_jump(sites("regression", [1, 1, 1], 80))
    config = config_for(frame, "regression", methods="auto", train={"steps": 2})
    aclmpi.run(config, "without")
    answers_without = held_out(frame, "without").prediction

    monkeypatch.setitem(MEMBERS, "stump", StumpMember())
    results = aclmpi.run(config, "r")["methods"]["auto"]
    assert results["blend"]["shares"]["stump"] > 0.9
    rows = held_out(frame, "r")
    assert (rows.prediction - rows.y).abs().max() < 5 < (answers_without - rows.y).abs().max()
    assert [path.name for path in Path("r/models").iterdir()] == ["auto"]
    assert held_out(frame, "without").prediction.equals(answers_without)

    new = with_jump(sites("regression", [1], 40, seed=1)).assign(site="new")
    new.assign(y=new.y + 30).to_csv("new.csv", index=False)
    aclmpi.join("r", "new.csv", "new")
    predicted = aclmpi.predict("r", "new.csv").to_frame().prediction
    assert (predicted - new.y).mean() == pytest.approx(30, abs=2)

    assert main(["export", "r", "new.onnx", "--client", "new"]) == 0
    columns = {name: new[name].to_numpy(np.float32) for name in FEATURES}
    (exported,) = onnxruntime.InferenceSession("new.onnx").run(None, columns)
    np.testing.assert_allclose(exported, predicted, rtol=1e-4)

    monkeypatch.delitem(MEMBERS, "stump")
    with pytest.raises(aclmpi.InputError, match="a kind of model that this aclmpi does not know"):
        aclmpi.predict("r", "new.csv")
