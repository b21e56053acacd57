"""The method `linear`, against libraries, plain quadrature, refitting and simulated truth."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit, softmax, stdtrit
from scipy.stats import spearmanr
from support import ACLMPI, Killed, execute, read_json, save_client, save_config

import aclmpi
from aclmpi.app.cli.entry import main
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.methods.mixed.design import choose_design
from aclmpi.methods.mixed.findings import draw_findings
from aclmpi.methods.mixed.fitting import Fitter
from aclmpi.methods.mixed.sums import MixedRows
from aclmpi.methods.mixed.terms import Term, TermKind
from aclmpi.methods.mixed.work import MixedWork
from aclmpi.tasks.likelihoods import Gaussian

KEYS = {
    "number": {"task": "regression"},
    "binary": {},
    "classes": {},
    "count": {"task": "count"},
    "time": {"event": "died"},
}


def patients(outcome, *, clients=10, rows=50, spread=0.6, seed=0):
    """Rows with a number that has gaps, a category, and a column that is constant in a client."""
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(clients), rng.integers(rows // 2, 3 * rows // 2, clients))
    count = len(site)
    beds, effects = rng.standard_normal((2, clients))[:, site]
    frame = pd.DataFrame(
        {
            "site": [f"s{number:02}" for number in site],
            "age": rng.normal(60, 10, count).round(1),
            "ward": rng.choice(["Acute", "Rehab", "Day"], count, p=[0.25, 0.5, 0.25]),
            "beds": (300 + 50 * beds).round(1),
        }
    )
    score = 0.06 * (frame.age - 60) + 0.7 * (frame.ward == "Acute") + 0.3 * beds + spread * effects
    score = score.to_numpy()
    frame.loc[rng.random(count) < 0.1, "age"] = np.nan
    if outcome == "number":
        return frame.assign(y=100 + 20 * (score + rng.standard_normal(count)))
    if outcome == "binary":
        return frame.assign(y=(rng.random(count) < expit(score)).astype(int))
    if outcome == "classes":
        utilities = score[:, None] * [1, 0, -1] + [0, 1, 0] + rng.gumbel(size=(count, 3))
        return frame.assign(y=np.array(["high", "mid", "low"])[utilities.argmax(1)])
    if outcome == "count":
        return frame.assign(y=rng.poisson(3 * np.exp(score)))
    times = np.ceil(100 * (rng.exponential(size=count) / np.exp(score)) ** 0.7)
    ends = rng.integers(50, 300, count)
    return frame.assign(y=np.minimum(times, ends), died=(times <= ends).astype(int))


def config_of(frame, outcome, **data):
    frame.to_csv("rows.csv", index=False)
    keys = {"path": "rows.csv", "client": "site", "label": "y", "test_share": 0}
    if "test_column" in data:
        del keys["test_share"]
    return {"data": keys | KEYS[outcome] | data, "methods": ["linear"]}


def fit(frame, outcome, out="run", **data):
    return aclmpi.run(config_of(frame, outcome, **data), out)["methods"]["linear"]


def by_term(entry):
    return pd.DataFrame(entry["coefficients"]).set_index("term")


def columns_of(frame, entry):
    """The value of each term of the formula, as a reader would fill it in."""
    formula = entry["formula"]
    columns = {}
    for term in formula["predictors"][0]["weights"]:
        name, _, value = term.partition("=")
        if term == "(intercept)":
            columns[term] = np.ones(len(frame))
        elif not value:
            columns[term] = frame[name].fillna(formula["if_missing"][term])
        else:
            columns[term] = frame[name].isna() if value == "(missing)" else frame[name] == value
    return pd.DataFrame(columns).astype(float)


def test_a_number_has_the_estimates_of_statsmodels():
    from statsmodels.api import MixedLM

    frame = patients("number")
    frame["rare"] = (frame.index % 150 == 0).astype(int)  # whose 1 is over ten deviations out
    entry = fit(frame, "number")
    ours = by_term(entry)
    expected_terms = {"(intercept)", "age", "age=(missing)", "beds", "rare"}
    assert set(ours.index) == expected_terms | {"ward=Acute", "ward=Day"}
    assert ours.against["ward=Day"] == "Rehab"

    theirs = MixedLM(frame.y, columns_of(frame, entry), frame.site).fit(reml=True)
    np.testing.assert_allclose((ours.estimate - theirs.fe_params) / theirs.bse_fe, 0, atol=0.01)
    np.testing.assert_allclose(ours.se / theirs.bse_fe, 1, atol=0.01)
    between = entry["between_clients"]
    assert between["intercept_sd"] == pytest.approx(theirs.cov_re.iloc[0, 0] ** 0.5, rel=0.01)
    assert entry["residual_sd"] == pytest.approx(theirs.scale**0.5, rel=0.001)
    own = [effect.iloc[0] for effect in theirs.random_effects.values()]
    np.testing.assert_allclose(between["intercepts"], own, atol=0.1)

    # Ten clients leave a column of theirs about eight degrees of freedom, and the others hundreds.
    widths = (ours.upper - ours.estimate) / ours.se
    assert widths["beds"] == pytest.approx(stdtrit(8, 0.975), abs=0.03)
    assert widths["age"] == pytest.approx(1.965, abs=0.01)


@pytest.mark.parametrize("outcome", ["binary", "count"])
def test_tiny_clients_have_the_estimates_of_plain_quadrature(outcome):
    frame = patients(outcome, clients=150, rows=4, spread=1.0).dropna().drop(columns="beds")
    frame = frame.reset_index(drop=True).assign(age=lambda rows: (rows.age - 60) / 10)
    entry = fit(frame, outcome)
    ours = by_term(entry)
    x, y = torch.tensor(columns_of(frame, entry).to_numpy()), torch.tensor(frame.y.to_numpy())
    membership = torch.tensor(pd.get_dummies(frame.site).to_numpy(float)).T
    grid = torch.linspace(-6, 6, 241, dtype=torch.float64)

    def loss(coefficients, spread):
        scores = (x @ coefficients)[:, None] + spread * grid
        totals = scores.exp() if outcome == "count" else torch.nn.functional.softplus(scores)
        return -(membership @ (y[:, None] * scores - totals) - grid**2 / 2).logsumexp(1).sum()

    def loss_and_gradient(values):
        point = torch.tensor(values, requires_grad=True)
        value = loss(point[:-1], point[-1])
        return value.item(), torch.autograd.grad(value, point)[0].numpy()

    best = torch.tensor(minimize(loss_and_gradient, [0] * len(ours) + [1.0], jac=True).x)
    hessian = torch.autograd.functional.hessian(lambda point: loss(point[:-1], point[-1]), best)
    errors = hessian.inverse().diagonal().sqrt()[:-1].numpy()
    np.testing.assert_allclose((ours.estimate - best[:-1].numpy()) / errors, 0, atol=0.1)
    np.testing.assert_allclose(ours.se / errors, 1, atol=0.07)
    assert entry["between_clients"]["intercept_sd"] == pytest.approx(best[-1].item(), rel=0.05)


def test_many_classes_at_one_client_have_the_estimates_of_statsmodels():
    from statsmodels.api import MNLogit

    frame = patients("classes", clients=1, rows=400).drop(columns="beds")
    entry = fit(frame, "classes")
    assert entry["between_clients"]["intercept_sd"] is None
    codes = frame.y.map({"mid": 0, "high": 1, "low": 2})
    theirs = MNLogit(codes, columns_of(frame, entry)).fit(disp=False)
    for place, name in enumerate(["high", "low"]):
        ours = by_term(entry)[by_term(entry)["class"] == name]
        np.testing.assert_allclose(ours.estimate, theirs.params[place], rtol=1e-3, atol=1e-4)
        np.testing.assert_allclose(ours.se[1:], theirs.bse[place][1:], rtol=1e-3)
        assert "spread between clients" in ours.note["(intercept)"]


@pytest.mark.parametrize("grain", [1, 10])
def test_hazard_ratios_are_those_of_coxs_model(grain):
    from lifelines import CoxPHFitter

    frame = patients("time", rows=80, spread=0)
    frame["y"] = frame.y // grain  # which puts events at time 0
    entry = fit(frame, "time")
    ours = by_term(entry).drop(["(intercept)", "beds"])
    x = columns_of(frame, entry).drop(columns="(intercept)")
    theirs = CoxPHFitter().fit(x.assign(y=frame.y, died=frame.died), "y", "died").summary
    theirs = theirs.loc[ours.index]
    np.testing.assert_allclose((ours.estimate - theirs["coef"]) / theirs["se(coef)"], 0, atol=0.5)
    np.testing.assert_allclose(ours.se / theirs["se(coef)"], 1, atol=0.07)

    stored = pd.read_csv("run/coefficients.csv").set_index("term").loc[ours.index]
    np.testing.assert_allclose(stored.hazard_ratio, np.exp(ours.estimate))
    np.testing.assert_allclose(stored.hazard_ratio_upper, np.exp(ours.upper))


def test_coarse_times_give_the_hazard_ratios_of_the_exact_discrete_model():
    """Cox's model is no reference here, since its rule for ties draws the estimates towards 0."""
    from statsmodels.api import GLM, families

    frame = patients("time", clients=1, rows=800).drop(columns="beds")
    frame["y"] = (frame.y // 60).clip(upper=2)
    entry = fit(frame, "time")
    ours = by_term(entry).drop("(intercept)")

    years = frame.loc[frame.index.repeat(frame.y.astype(int) + 1)]
    year = years.groupby(level=0).cumcount()
    x = columns_of(frame, entry).loc[years.index, ours.index].to_numpy()
    design = np.column_stack([x, np.eye(3)[year]])
    happened = ((year == years.y) & (years.died == 1)).to_numpy(float)
    theirs = GLM(happened, design, families.Binomial(families.links.CLogLog())).fit()
    np.testing.assert_allclose(ours.estimate, theirs.params[: len(ours)], atol=1e-3)
    np.testing.assert_allclose(ours.se, theirs.bse[: len(ours)], rtol=0.03)


def by_hand(outcome, entry, scores):
    """The columns of a prediction, from scores (rows, predictors) and the formula's rule."""
    formula = entry["formula"]
    if outcome == "number":
        return {"prediction": scores[:, 0]}
    if outcome == "count":
        return {"prediction": np.exp(scores[:, 0])}
    if outcome == "binary":
        return {"p(1)": expit(scores[:, 0])}
    if outcome == "classes":
        names = [formula["reference_class"], *(each["class"] for each in formula["predictors"])]
        chances = softmax(np.column_stack([np.zeros(len(scores)), scores]), axis=1)
        return {f"p({name})": column for name, column in zip(names, chances.T, strict=True)}
    baseline = pd.DataFrame(formula["baseline"])
    hazard = np.interp(77, baseline.time, baseline.cumulative_hazard)
    return {"risk": scores[:, 0], "s(77)": np.exp(-hazard * np.exp(scores[:, 0]))}


@pytest.mark.parametrize("outcome", KEYS)
def test_the_formula_gives_the_predictions_of_old_and_new_clients(outcome):
    frame = patients(outcome, clients=6)
    entry = fit(frame, outcome, bounds="none")
    new = frame.iloc[::7].reset_index(drop=True)
    new.loc[:9, "site"] = "elsewhere"
    new.loc[3, "ward"] = "unheard of"
    assert new.age.isna().any()

    weights = pd.DataFrame([each["weights"] for each in entry["formula"]["predictors"]]).T
    intercepts = pd.DataFrame(entry["between_clients"]["intercepts"], sorted(set(frame.site)))
    assert intercepts.abs().max(axis=None) > 0.1
    own = intercepts.reindex(new.site, fill_value=0).to_numpy()
    scores = (columns_of(new, entry) @ weights).to_numpy() + own
    found = aclmpi.predict("run", new, allow_new=True, at=[77] if outcome == "time" else [])
    for name, expected in by_hand(outcome, entry, scores).items():
        np.testing.assert_allclose(found.columns[name], expected, rtol=1e-4, atol=1e-5)

    page = Path("run/report.html").read_text()
    assert "[ward=Acute]" in page and "against Rehab" in page


@pytest.mark.parametrize("outcome", ["number", "count", "classes"])
def test_a_client_that_joins_with_anothers_rows_gets_its_intercept(outcome):
    frame = patients(outcome, clients=6, rows=16)
    fit(frame, outcome)
    rows = frame[frame.site == "s02"].drop(columns="site")
    aclmpi.join("run", rows, "twin")
    x = torch.randn(3, len(read_json("run/run.json")["encoding"]["mean"]))
    joined, trained, other = (aclmpi.load_model("run", name)(x) for name in ("twin", "s02", "s01"))
    assert torch.allclose(joined, trained, rtol=1e-3, atol=1e-3)
    assert not torch.allclose(joined, other, rtol=1e-2, atol=1e-2)


def test_intervals_of_predictions_allow_for_clients_with_few_rows():
    frame = patients("number", clients=500, rows=3, spread=2.0)
    frame["part"] = np.where(frame.duplicated("site"), "train", "test")
    frame = frame[frame.duplicated("site", keep=False)]
    entry = fit(frame, "number", test_column="part")
    assert entry["metrics"]["coverage"]["mean"] == pytest.approx(0.9, abs=0.04)


def test_terms_that_cannot_be_estimated_say_why_and_leave_the_others_right():
    frame = patients("binary")
    plain = by_term(fit(frame[frame.index % 20 > 0], "binary", "plain"))
    frame = frame.assign(constant=7.5, weeks=frame.beds * 7, cured=(frame.index % 20 == 0) * 1)
    frame.loc[frame.cured == 1, "y"] = 0
    entry = fit(frame, "binary")
    ours = by_term(entry)

    assert set(ours.index[ours.estimate.isna()]) == {"constant", "weeks", "cured"}
    assert ours.note["constant"] == "not estimable: it is the same in every training row"
    assert ours.note["weeks"] == "not estimable: it is collinear with beds"
    assert "includes the effect of weeks" in ours.note["beds"]
    assert "separated" in ours.note["cured"]
    assert -8 < entry["formula"]["predictors"][0]["weights"]["cured"] < -2
    np.testing.assert_allclose(
        (ours.estimate[plain.index] - plain.estimate) / plain.se, 0, atol=0.2
    )
    assert Path("run/coefficients.csv").read_text().count("not estimable") == 3


def test_columns_that_tell_all_clients_apart_get_no_standard_error():
    entry = fit(patients("number", clients=2), "number")
    assert entry["between_clients"]["intercept_sd"] is None
    ours = by_term(entry)
    assert set(ours.index[ours.se.isna()]) == {"(intercept)", "beds"}


def test_an_outcome_that_the_client_decides_has_no_estimates():
    frame = patients("binary").assign(y=lambda rows: rows.site.isin(["s01", "s04", "s05"]) * 1)
    entry = fit(frame.drop(columns="beds"), "binary")
    assert by_term(entry).se.isna().all()
    assert any("did not settle" in note for note in entry["notes"])
    assert aclmpi.predict("run", frame).labels == frame.y.tolist()


def test_overdispersed_counts_get_wider_intervals():
    frame = patients("count")
    plain = fit(frame, "count", "plain")
    scaled = fit(frame.assign(y=9 * frame.y), "count")
    assert scaled["dispersion"] == pytest.approx(9 * plain["dispersion"], rel=0.15)
    np.testing.assert_allclose(by_term(scaled).se, by_term(plain).se, rtol=0.08)


def test_intervals_cover_with_four_clients():
    rng = np.random.default_rng(0)
    clients = np.repeat(np.arange(4), [10, 20, 30, 60])
    terms = [Term(name="", column="", kind=TermKind.NUMBER, inputs=(place,)) for place in (0, 1)]
    aggregator = World().aggregator
    hits = []
    for _ in range(500):
        of_client, effects = rng.standard_normal((2, 4))[:, clients]
        x = np.column_stack([rng.standard_normal(len(clients)), of_client])
        y = x.sum(1) + effects + rng.standard_normal(len(clients))
        design = choose_design(terms, x, aggregator)
        rows = MixedRows(z=design.standardise(x), responses=y, slots=clients, slot_count=4)
        fitter = Fitter(rows, design, Gaussian(origin=0, unit=1), aggregator, has_repeats=True)
        search = fitter.search_to_end()
        found = draw_findings(fitter, search, fitter.fit(search))
        reach = found.standard_errors * stdtrit(1 / found.inverse_freedom, 0.975)
        hits.append(np.abs(found.estimates[:, 0] - [0, 1, 1]) <= reach[:, 0])
    np.testing.assert_allclose(np.mean(hits, 0), 0.95, atol=0.025)


def test_contributions_are_what_refitting_gives():
    frame = patients("binary", clients=12, rows=70).drop(columns="beds")
    frame["site"] = frame.site.clip(upper="s08")  # which is too large for one step
    frame["part"] = np.where(frame.index % 3, "train", "test")

    def losses(entry):
        return np.array(entry["metrics"]["log_loss"]["per_client"])

    entry = fit(frame, "binary", test_column="part")
    refitted = []
    for site in sorted(set(frame.site)):
        rest = frame[(frame.site != site) | (frame.part == "test")]
        refitted.append(losses(fit(rest, "binary", site, test_column="part")) - losses(entry))
    refitted = np.array(refitted).T

    stepped = np.array(entry["contributions"])
    apart = ~np.eye(9, dtype=bool)
    assert not stepped.diagonal().any()
    assert spearmanr(stepped[apart], refitted[apart]).statistic > 0.9
    assert np.polyfit(refitted[apart], stepped[apart], 1)[0] == pytest.approx(1, abs=0.2)
    np.testing.assert_allclose(
        entry["own_contributions"], refitted.diagonal(), rtol=0.2, atol=0.005
    )
    assert "Who helps whom" in Path("run/report.html").read_text()


def numbers_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [number for each in value for number in numbers_in(each)]
    return [np.nan if value is None else value] if not isinstance(value, str) else []


def test_three_ranks_agree_with_one_under_disclosure():
    frame = patients("time", clients=8)
    frame["rare"] = (frame.index % 150 == 1) * 1
    frame["part"] = np.where(frame.index % 4, "train", "test")
    frame.loc[[1, 2, 3], "site"] = "tiny a"
    frame.loc[[5, 6, 7], "site"] = "tiny b"
    config = config_of(frame, "time", test_column="part") | {"disclosure": {"min_count": 5}}
    one = aclmpi.run(config, "one")["methods"]["linear"]
    execute(ACLMPI, "run", save_config(config), "--out", "three", ranks=3)
    three = read_json("three/results.json")["methods"]["linear"]
    for key in ("coefficients", "between_clients", "formula", "contributions"):
        np.testing.assert_allclose(numbers_in(three[key]), numbers_in(one[key]), 1e-5, 1e-8)

    assert "disclosure.min_count" in by_term(one).note["rare"]
    assert one["between_clients"]["intercepts"][-2:] == [0, 0]
    assert one["contributions"][0][-2:] == [None, None]
    assert one["contributions"][0][1] is not None
    assert "mixed model's likelihood" in json.dumps(read_json("three/disclosures.json"))


def test_a_killed_fit_resumes_bit_for_bit(monkeypatch):
    config = config_of(patients("count"), "count") | {"train": {"checkpoint_seconds": 0}}
    whole = aclmpi.run(config, "whole")["methods"]["linear"]
    real_step = MixedWork.step
    taken = []

    def step(work, number):
        taken.append(number)
        if len(taken) == 4:
            raise Killed
        real_step(work, number)

    monkeypatch.setattr(MixedWork, "step", step)
    with pytest.raises(Killed):
        aclmpi.run(config, "cut")
    resumed = aclmpi.run(config, "cut", resume=True)["methods"]["linear"]
    assert taken[4] > 0
    assert resumed["coefficients"] == whole["coefficients"]


def test_vectors_are_fitted_in_their_own_units_and_planned():
    rng = np.random.default_rng(0)
    for client in range(3):
        x = rng.normal([5, -200], [0.1, 30], (40, 2))
        part = x, x @ [4, 0.01] + client + rng.normal(0, 0.01, 40)
        save_client("clients", f"c{client}", part, part)
    data = {"source": "arrays", "path": "clients", "task": "regression"}
    config = {"data": data, "methods": [{"name": "linear", "label": "mine"}]}
    estimates = by_term(aclmpi.run(config, "run")["methods"]["mine"]).estimate
    assert estimates[["x0", "x1"]].tolist() == pytest.approx([4, 0.01], rel=0.02)
    assert main(["plan", save_config(config), "--out", "planned"]) == 0


def test_what_it_cannot_do_is_refused_by_name():
    frame = patients("binary", clients=3)
    private = config_of(frame, "binary", test_share=0.2) | {"privacy": {"epsilon": 1}}
    with pytest.raises(InputError, match="linear cannot be made private"):
        aclmpi.run(private, "private")
    with pytest.raises(InputError, match="linear takes at most 20 classes"):
        fit(frame.assign(y=[f"c{row % 21}" for row in frame.index]), "classes", "many")

    images = np.zeros((8, 6, 6, 1), np.uint8), np.arange(8) % 2
    for name in "ab":
        save_client("images", name, images, images)
    with pytest.raises(InputError, match="linear needs a table"):
        aclmpi.run(
            {"data": {"source": "arrays", "path": "images"}, "methods": ["linear"]}, "pixels"
        )


def test_an_exported_survival_model_gives_absolute_risks():
    onnxruntime = pytest.importorskip("onnxruntime")
    frame = patients("time", clients=3)
    frame["y"] //= 60
    fit(frame, "time")
    assert main(["export", "run", "m.onnx", "--client", "s01", "--at", "0,2.5"]) == 0

    session = onnxruntime.InferenceSession("m.onnx")
    inputs = {name: frame[name].to_numpy(np.float32) for name in ("age", "beds")}
    risk, absolute = session.run(None, inputs | {"ward": frame.ward.to_numpy(object)})
    said = aclmpi.predict("run", frame, "s01", at=[0, 2.5]).to_frame()
    np.testing.assert_allclose(risk, said.risk, atol=1e-5)
    np.testing.assert_allclose(absolute, 1 - said[["s(0)", "s(2.5)"]], atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["times"]) == [0, 2.5]
