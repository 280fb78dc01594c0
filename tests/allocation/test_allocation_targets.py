"""Planning for several outcomes and domains, from a pilot or a prior."""

import copy
import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import jaxsurvey as js
from jaxsurvey.allocation import allocate, estimate
from jaxsurvey.studies.allocation.joint_report import compare_with_targets

OUTCOMES = ["y1", "y2"]
COLUMNS = {"size": "x", "outcome": OUTCOMES, "strata": "h"}
COSTS = {0: 1.0, 1: 2.5, 2: 1.7, 3: 4.0}
PRIOR = {"slope": 30, "correlation": 0.7, "sample_size": 10}
METHODS = ["neyman", "cochran", "bayes"]


def generate_frame(stratum_size, seed=0):
    """Four strata in two regions. `sector` cuts across the strata."""
    rng, stratum = np.random.default_rng(seed), np.arange(4 * stratum_size) % 4
    x = rng.uniform(1, 4, len(stratum)) * (1 + stratum)
    errors = np.sqrt(x) * rng.normal(size=(2, len(x)))
    sector = np.arange(len(x)) // 4 % 2
    return pd.DataFrame(
        {
            "h": stratum,
            "region": np.where(stratum < 2, "North", "South"),
            "sector": np.where(sector, "trade", "farm"),
            "x": x,
            "y1": (3 + sector) * x + (1 + stratum % 2) * errors[0],
            "y2": 5 * x + (6 - 3 * (stratum % 2)) * errors[1],
        }
    )


@pytest.fixture(scope="module")
def frame():
    return generate_frame(500)


@pytest.fixture(scope="module")
def pilot(frame):
    return frame.head(80)


def compute_stratum_moments(method, units, pilot, outcome, n):
    """A stratum's expected total, and its variance at each `n`, from the formulas."""
    count, x, y, frame_x = len(units), pilot.x, pilot[outcome], units.x
    ratio = y.sum() / x.sum()
    if method == "neyman":
        return count * y.mean(), count * (count - n) / n * y.var()
    if method == "cochran":
        return ratio * frame_x.sum(), count * (count - n) / n * (y - ratio * x).var()
    v = ((y - ratio * x) ** 2 / x).sum() / (len(x) - 3)
    factor = (n - 1) / (n - 3) * (count - n) * count / n
    return ratio * frame_x.sum(), v * frame_x.mean() * factor


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("rate", [1.0, 0.8])
def test_plans_equal_brute_force(method, rate):
    frame = generate_frame(18)
    pilot, sizes = (
        frame.head(32),
        np.array(list(product(range(round(4 / rate), 19), repeat=4))),
    )
    squared_cvs = []
    for outcome, strata in product(OUTCOMES, [[0, 1, 2, 3], [0, 1], [2, 3]]):
        moments = [
            compute_stratum_moments(
                method,
                frame[frame.h == h],
                pilot[pilot.h == h],
                outcome,
                rate * sizes[:, h],
            )
            for h in strata
        ]
        total, variance = map(sum, zip(*moments, strict=True))
        squared_cvs.append(variance / total**2)
    cvs, costs = np.sqrt(squared_cvs).T, sizes @ list(COSTS.values())
    options = COLUMNS | {"domains": "region", "method": method, "response_rate": rate}

    def find_row(plan):
        row = np.flatnonzero((sizes == plan.sizes.to_numpy()).all(1)).item()
        np.testing.assert_allclose(plan.targets.expected_cv, cvs[row])
        return row

    target = np.median(cvs.max(1))
    row = find_row(allocate(frame, pilot, **options, costs=COSTS, target_cv=target))
    assert cvs[row].max() <= target * (1 + 1e-12)
    assert costs[row] == approx(costs[cvs.max(1) <= target * (1 + 1e-12)].min())

    losses = cvs**2 @ [3, 3, 3, 1, 1, 7]
    options["loss_weights"] = {"y1": 3, ("y2", "South"): 7}
    row = find_row(allocate(frame, pilot, **options, costs=COSTS, budget=90.05))
    assert losses[row] == approx(losses[costs <= 90.05].min())
    row = find_row(allocate(frame, pilot, **options, n=41))
    assert losses[row] == approx(losses[sizes.sum(1) == 41].min())


def test_shadow_prices_are_the_cost_of_tightening():
    frame = generate_frame(20_000)
    options = COLUMNS | {"domains": "region", "costs": COSTS, "method": "cochran"}
    base = {"y1": 0.003, "y2": 0.0045}
    plan = allocate(frame, frame.head(80), **options, target_cv=base)
    assert 0 < plan.targets.binding.sum() < 6
    for key, row in plan.targets.iterrows():
        tighter, looser = (
            allocate(
                frame, frame.head(80), **options, target_cv=base | {key: target}
            ).cost
            for target in row.target_cv * np.array([0.99, 1.01])
        )
        # The cost is convex in the target, and whole numbers move it by a unit's cost.
        assert plan.cost - looser - 4 < row.shadow_price < tighter - plan.cost + 4
        assert row.shadow_price == approx((tighter - looser) / 2, rel=0.05, abs=2)
        assert row.binding == (row.expected_cv > 0.999 * row.target_cv)


def test_a_population_target_joins_the_domains(frame, pilot):
    targets = {"y1": 0.03, "y2": 0.05, "y2:all": 0.012}
    plan = allocate(frame, pilot, **COLUMNS, domains="region", target_cv=targets)
    assert plan.targets.binding["y2", "all"]
    assert (plan.targets.expected_cv <= plan.targets.target_cv).all()
    assert "y2:all" in repr(plan)


def test_a_target_that_needs_a_census_gets_it(frame, pilot):
    plan = allocate(
        frame, pilot, **COLUMNS, domains="region", target_cv={"North": 1e-12}
    )
    assert plan.sizes.tolist() == [500, 500, 4, 4]


@pytest.mark.parametrize("method", METHODS[:2])
def test_split_domains_have_the_linearised_variance(frame, method):
    plan = allocate(
        frame,
        frame,
        **COLUMNS,
        domains=["region", "sector"],
        method=method,
        target_cv=0.03,
    )
    x, is_farm = (
        frame.x if method == "cochran" else 1 + 0 * frame.x,
        frame.sector == "farm",
    )
    residuals = is_farm * (frame.y1 - x * frame.y1[is_farm].sum() / x[is_farm].sum())
    variance = (500 * (500 - plan.sizes) / plan.sizes) @ residuals.groupby(
        frame.h
    ).var()
    expected_cv = np.sqrt(variance) / frame.y1[is_farm].sum()
    assert plan.targets.expected_cv["y1", "farm"] == approx(expected_cv)
    assert plan.targets.expected_cv.max() <= 0.03


def test_domain_estimates_equal_those_of_a_design(frame, pilot):
    sample = allocate(frame, pilot, **COLUMNS, n=200).draw().assign(count=500)
    design = js.Design(sample, strata="h", population="count", weights="weight")
    for domains in ("region", "sector"):
        options = COLUMNS | {"outcome": "y1", "domains": domains}
        result = estimate(frame, sample, **options, method="horvitz_thompson")
        expected = js.mean(design, "y1", by=domains)
        np.testing.assert_allclose(result.estimate, expected.estimate)
        np.testing.assert_allclose(result.cov, expected.cov, atol=1e-12)
    ratio = js.ratio(design, "y1", "x", by="sector")
    mean_x = frame.groupby("sector").x.mean().to_numpy()
    result = estimate(frame, sample, **options)
    np.testing.assert_allclose(result.estimate, ratio.estimate * mean_x)
    np.testing.assert_allclose(result.se, ratio.se * mean_x, rtol=0.15)


def test_a_take_all_stratum_splits_no_domain(frame, pilot):
    options = {
        "size": "x",
        "strata": "region",
        "domains": "region",
        "take_all_above": 7.5,
    }
    plan = allocate(
        frame, pilot[pilot.x < 7.5], **options, outcome=OUTCOMES, target_cv=0.02
    )
    truth = frame.groupby("region").y2.mean()
    np.testing.assert_allclose(plan.targets.expected_mean["y2"][1:], truth, rtol=0.15)
    result = estimate(frame, plan.draw(), **options, outcome="y2")
    assert ((result.estimate - truth).abs() < 4 * result.se).all()
    census = estimate(frame, frame, **options, outcome="y2")
    np.testing.assert_allclose(census.confint(), np.c_[truth, truth])


@pytest.mark.parametrize("method", METHODS)
def test_a_prior_gives_its_implied_variances(frame, method):
    correlations = pd.Series([0.5, 0.6, 0.7, 0.9])
    prior = PRIOR | {"correlation": correlations.to_dict()}
    plan = allocate(
        frame, None, size="x", strata="h", prior=prior, n=200, method=method
    )
    variance, n = 900 * frame.groupby("h").x.var() / correlations**2, plan.sizes
    if method != "neyman":
        variance *= 1 - correlations**2
    if method == "bayes":
        variance *= 9 / 7 * (n - 1) / (n - 3)
    assert plan.expected_se == approx(np.sqrt(500 * (500 - n) / n @ variance) / 2000)
    assert (n - 200 * variance**0.5 / (variance**0.5).sum()).abs().max() < 2
    assert plan.targets.expected_mean.item() == approx(30 * frame.x.mean())


def test_a_prior_and_a_pilot_follow_the_conjugate_update(frame, pilot):
    prior = {"slope": 4.0, "correlation": 0.8, "sample_size": 6}
    plan = allocate(frame, pilot, size="x", outcome="y2", prior=prior, n=100, b=1.5)
    x, y, frame_x = pilot.x, pilot.y2, frame.x
    precisions = np.array([6 * (frame_x**0.5).mean(), (x**0.5).sum()])
    slopes = np.array([4.0, (y / x**0.5).sum() / precisions[1]])
    v = 16 * frame_x.var() * (1 / 0.64 - 1) / (frame_x**1.5).mean()
    rss = 5 * v + ((y - slopes[1] * x) ** 2 / x**1.5).sum()
    rss += np.ptp(slopes) ** 2 / (1 / precisions).sum()
    terms = 1900 * (frame_x**1.5).mean() + (1900 * frame_x.mean()) ** 2 / (
        100 * (frame_x**0.5).mean()
    )
    assert plan.expected_se == approx(np.sqrt(rss / 83 * 99 / 97 * terms) / 2000)
    slope = np.average(slopes, weights=precisions)
    assert plan.targets.expected_mean.item() == approx(slope * frame_x.mean())


def test_a_prior_fills_in_for_a_stratum_without_pilot_units(frame, pilot):
    priors = {"y1": PRIOR | {"slope": 3.5}, "y2": PRIOR | {"slope": 5}}
    options = COLUMNS | {"prior": priors, "domains": "region", "target_cv": 0.02}
    both = allocate(frame, pilot[pilot.region == "North"], **options)
    alone = allocate(frame, None, **options)
    assert both.sizes[2:].tolist() == alone.sizes[2:].tolist()
    assert both.sizes[:2].tolist() != alone.sizes[:2].tolist()


@pytest.mark.parametrize("seed", range(3))
def test_order_labels_and_units_change_nothing(frame, pilot, seed):
    def transform(table):
        return table.assign(
            h=table.h.map(dict(enumerate("dcba"))),
            sector=table.sector.map({"farm": 9, "trade": 2}),
            x=table.x * 10.0 ** (3 * seed - 3),
            y1=table.y1 * -1e7,
        ).sample(frac=1, random_state=seed)

    options = COLUMNS | {"domains": "sector", "method": METHODS[seed], "budget": 300}
    expected = allocate(frame, pilot, **options)
    plan = allocate(
        transform(frame),
        transform(pilot),
        **options | {"outcome": OUTCOMES[::-1], "costs": 7, "budget": 2100},
    )
    assert plan.sizes.tolist()[::-1] == expected.sizes.tolist()

    sample, options = expected.draw(), {"size": "x", "strata": "h", "outcome": "y1"}
    options["method"] = ["ratio", "horvitz_thompson", "prediction"][seed]
    limits = estimate(transform(frame), transform(sample), **options).confint()
    np.testing.assert_allclose(
        limits.iloc[0, ::-1] / -1e7,
        estimate(frame, sample, **options).confint().iloc[0],
    )


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))]
)
def test_results_survive_pickling(frame, pilot, duplicate):
    plan = allocate(frame, pilot, **COLUMNS, domains="sector", target_cv=0.05)
    assert repr(duplicate(plan)) == repr(plan)
    pd.testing.assert_frame_equal(duplicate(plan).targets, plan.targets)
    pd.testing.assert_frame_equal(duplicate(plan).draw(3), plan.draw(3))
    options = {"size": "x", "strata": "h", "outcome": "y1"}
    for result in (
        estimate(frame, plan.draw(), **options, domains="sector"),
        js.allocation.fit_exponent(pilot, **options),
    ):
        pd.testing.assert_frame_equal(duplicate(result).to_frame(), result.to_frame())
        pd.testing.assert_frame_equal(duplicate(result).cov, result.cov)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"maximum": {2: 5}}, "out of reach for 'y1' in domain 'all'"),
        (
            {"target_cv": {"y2:South": 1e-3}, "response_rate": 0.5},
            "'y2' in domain 'South'",
        ),
        ({"target_cv": {"Suoth": 0.1}}, "Did you mean 'South'"),
        ({"target_cv": {"y1": 0}}, r"target_cv\['y1'\] must be a positive"),
        ({"target_cv": {}}, "is empty"),
        ({"n": 100}, "exactly one"),
        ({"loss_weights": {"y1": 2}}, "applies to n or budget"),
        ({"outcome": ["y1", "y1"]}, "twice"),
        ({"outcome": ["y1", "zero"]}, "mean of 'zero' in domain 'all' is 0"),
        ({"domains": "regoin"}, "Did you mean 'region'"),
        ({"domains": "rare"}, "Domain 'True' of 'rare' cuts across stratum '0'"),
        ({"domains": "sector"}, "Domain 'farm' cuts across strata.*column 'sector'"),
        ({"response_rate": 80}, "Stratum '0' has a `response_rate` of 80"),
        ({"size": None, "strata": 3}, "need the column `size`"),
        ({"prior": {"slope": 3, "correlation": 0.5}}, "lacks the key 'sample_size'"),
        ({"prior": PRIOR | {"slop": 1}}, "Did you mean 'slope'"),
        ({"prior": {"y3": PRIOR}}, "'y3'"),
        ({"prior": PRIOR | {"correlation": 1}}, "correlation of 1"),
        ({"prior": PRIOR | {"correlation": -0.5}}, "sign of the slope"),
        ({"prior": PRIOR | {"slope": {0: 3}}}, "Stratum '1' is missing from `prior"),
        ({"prior": PRIOR | {"sample_size": 3}, "pilot": None}, "has 3 units from"),
        (
            {"prior": PRIOR, "pilot": None, "domains": "sector"},
            "'farm' of 'sector' cuts",
        ),
        ({"prior": PRIOR, "pilot": None, "b": "estimate"}, "needs a pilot"),
        ({"prior": PRIOR, "size": "one"}, "Stratum '0' has one size"),
    ],
)
def test_bad_input_is_named(frame, options, message):
    frame = frame.assign(zero=0.0, one=1.0, rare=frame.index >= 1990)
    arguments = COLUMNS | {"domains": "region", "target_cv": 0.02}
    arguments["pilot"] = frame.head(80).drop(columns="sector")
    with pytest.raises(js.SurveyError, match=message):
        allocate(frame, **arguments | options)


def test_the_command_plans_for_domains_and_from_a_prior(cli, tmp_path, frame, pilot):
    frame.assign(rate=0.9).to_csv(tmp_path / "frame.csv", index=False)
    pilot.to_csv(tmp_path / "pilot.csv", index=False)
    common = "--size x --strata h --overwrite --targets targets.csv"
    words = (
        f"frame.csv pilot.csv {common} --outcome y1 --outcome y2 --domains sector "
        "--target-cv 0.05 --target-cv y2:farm=0.03 --response-rate rate"
    )
    exit_code, output, _ = cli("allocate", *words.split())
    targets = {"y1": 0.05, "y2": 0.05, ("y2", "farm"): 0.03}
    plan = allocate(
        frame, pilot, **COLUMNS, domains="sector", target_cv=targets, response_rate=0.9
    )
    assert (exit_code, "shadow_price" in output) == (0, True)
    assert pd.read_csv(tmp_path / "allocation.csv").n.tolist() == plan.sizes.tolist()
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "targets.csv").expected_cv, plan.targets.expected_cv
    )

    words = f"frame.csv {common} --n 90 --prior slope=30 --prior correlation=0.7"
    assert "lacks the key 'sample_size'" in cli("allocate", *words.split())[2]
    assert cli("allocate", *words.split(), "--prior", "sample_size=10")[0] == 0
    plan = allocate(frame, size="x", strata="h", prior=PRIOR, n=90)
    assert pd.read_csv(tmp_path / "allocation.csv").n.tolist() == plan.sizes.tolist()


@pytest.mark.slow
def test_the_study_meets_the_planned_cvs(tmp_path, frame):
    frame.to_csv(tmp_path / "frame.csv", index=False)
    (tmp_path / "study.toml").write_text(
        'study = "allocation"\npilot = 160\n[frame]\npath = "frame.csv"\nsize = "x"\n'
        'outcomes = ["y1", "y2"]\nstrata = "h"\ndomains = ["region", "sector"]\n'
        "target_cv = 0.04\nresponse_rate = 0.8\nminimum = 15\n"
        "costs = { 0 = 1, 1 = 2, 2 = 1, 3 = 3 }\n"
    )
    results = js.studies.load(tmp_path / "study.toml").run(out=tmp_path / "results")
    rows = compare_with_targets(results)
    assert (rows.replicates == 1000).all()
    assert not rows.failed.any()
    assert (rows.planned_cv <= 0.04).all()
    # A CV has a Monte Carlo error of 2.2%.
    assert (rows.achieved_cv / rows.planned_cv).between(0.88, 1.12).all()
    assert rows.groupby("estimator").excess.max().between(0.88, 1.08).all()
    assert rows.coverage.between(0.92, 0.98).all()
    assert "planned CVs met" in (tmp_path / "results" / "report.html").read_text(
        "utf-8"
    )


@pytest.mark.slow
def test_the_study_spends_a_budget_and_equals_the_library(tmp_path, frame):
    frame.to_csv(tmp_path / "frame.csv", index=False)
    (tmp_path / "study.toml").write_text(
        'study = "allocation"\npilot = 20\n[frame]\npath = "frame.csv"\nsize = "x"\n'
        'outcomes = ["y1", "y2"]\nstrata = "h"\ndomains = "region"\nbudget = 90\n'
        "prior = { slope = 4, correlation = 0.8, sample_size = 5 }\n"
    )
    job = js.studies.load(tmp_path / "study.toml", replicates=50)
    results = job.run(out=tmp_path / "results")
    assert (compare_with_targets(results).cost == 90).all()
    data = job.replay(7).data
    sample = pd.DataFrame({"x": data["x"], "y1": data["y"][:, 0], "h": data["stratum"]})
    sample = sample[sample.h < 4].assign(
        region=np.where(sample.h < 2, "North", "South")[:90]
    )
    expected = estimate(frame, sample, **COLUMNS | {"outcome": "y1"}, domains="region")
    rows = results.replicates().query(
        "replicate == 7 and estimator == 'bayes_ratio' and outcome == 'y1'"
    )
    columns = ["estimate", "se", "lower", "upper"]
    np.testing.assert_allclose(
        rows[columns][1:], expected.to_frame()[columns], rtol=1e-8
    )


def test_extreme_budgets_give_the_bounds(frame, pilot):
    options = COLUMNS | {"domains": "region", "costs": 0.1}
    assert allocate(frame, pilot, **options, budget=1.6).sizes.tolist() == [4] * 4
    assert allocate(frame, pilot, **options, budget=1e9).sizes.tolist() == [500] * 4
    assert allocate(frame, pilot, **options, target_cv=50).sizes.tolist() == [4] * 4


def test_the_size_is_optional(frame, pilot):
    options = {"outcome": OUTCOMES, "strata": "h", "target_cv": 0.02}
    expected = allocate(frame, pilot, **options, size="x", method="neyman")
    plan = allocate(frame.drop(columns="x"), pilot, **options, method="cochran")
    assert plan.sizes.tolist() == expected.sizes.tolist()
    assert plan.expected_se.index.tolist() == OUTCOMES
