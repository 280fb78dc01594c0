import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import jaxsurvey as js
from jaxsurvey.allocation import allocate, estimate, fit_exponent

COLUMNS = {"size": "staff", "outcome": "sales", "strata": "region"}
COSTS = {"East": 1.0, "NA": 4.0, "Zürich": 2.5}
METHODS = ["bayes", "neyman", "cochran", "rule_size", "rule_root", "rule_total"]


@pytest.mark.parametrize("method", METHODS[1:])
def test_classical_allocations_follow_their_formulas(firms, pilot, method):
    frame, sampled = firms.groupby("region").staff, pilot.groupby("region")
    ratio = sampled.sales.transform("sum") / sampled.staff.transform("sum")
    factor = {
        "neyman": sampled.sales.std(),
        "cochran": (pilot.sales - ratio * pilot.staff).groupby(pilot.region).std(),
        "rule_size": 1,
        "rule_root": frame.mean() ** 0.5,
        "rule_total": frame.mean(),
    }[method]
    weight = frame.size() * factor / np.sqrt(pd.Series(COSTS))
    plan = allocate(firms, pilot, **COLUMNS, n=150, method=method, costs=COSTS)
    assert plan.sizes.sum() == 150
    assert (plan.sizes - 150 * weight / weight.sum()).abs().max() < 1
    assert plan.cost == plan.sizes @ pd.Series(COSTS)


@pytest.mark.parametrize("method", [*METHODS, "draper_guttman", "rao_ghangurde"])
def test_a_budget_and_a_target_are_met_closely(firms, pilot, method):
    options = COLUMNS | {"method": method, "costs": COSTS}
    assert 296 <= allocate(firms, pilot, **options, budget=300).cost <= 300
    assert 0.88 < allocate(firms, pilot, **options, target_se=0.9).expected_se <= 0.9


def test_bounds_and_take_all_strata(firms, pilot):
    plan = allocate(
        firms, pilot, **COLUMNS, n=150, minimum={"NA": 70}, maximum={"East": 20}
    )
    assert plan.sizes["East"] == 20
    assert plan.sizes["NA"] >= 70
    plan = allocate(
        firms, pilot[pilot.region != "NA"], **COLUMNS, n=250, take_all=["NA"]
    )
    assert plan.sizes["NA"] == plan.counts["NA"]
    plan = allocate(firms, pilot, **COLUMNS, n=150, take_all_above=60)
    assert plan.sizes["staff >= 60"] == (firms.staff >= 60).sum()
    assert plan.expected_se > 0


def test_size_classes_have_equal_root_totals_and_cross_with_a_column(firms):
    options = {"size": "staff", "n": 600, "method": "rule_size"}
    census = allocate(firms, strata=4, **options).draw()
    totals = np.sqrt(census.staff).groupby(census.stratum).sum()
    assert np.ptp(totals) < 0.05 * totals.mean()
    counts = allocate(firms, strata="region", cuts=[20], **options).counts
    assert (
        counts["NA, staff >= 20"]
        == ((firms.region == "NA") & (firms.staff >= 20)).sum()
    )
    assert len(allocate(firms, strata=["region", 3], **options).sizes) == 9


@pytest.mark.parametrize("method", METHODS[:3])
def test_constant_and_tiny_strata_are_ordinary(firms, method):
    firms.loc[firms.region == "NA", ["staff", "sales"]] = 7.0, 0.1
    firms.loc[:1, "region"] = "Tiny"
    plan = allocate(
        firms, firms.groupby("region").head(9), **COLUMNS, n=100, method=method
    )
    assert plan.sizes[["NA", "Tiny"]].tolist() == [4, 2]
    assert plan.sizes.sum() == 100


def test_order_units_labels_and_library_change_nothing(firms, pilot):
    expected = allocate(firms, pilot, **COLUMNS, n=150, b=1.5).sizes.tolist()

    def transform(table):
        codes = table.region.map({"East": 2, "NA": 10, "Zürich": 11})
        return table.assign(
            staff=table.staff * 1e6, sales=table.sales / 1e9, region=codes
        )[::-1]

    other = transform(pilot).astype({"region": float})
    assert (
        allocate(transform(firms), other, **COLUMNS, n=150, b=1.5).sizes.tolist()
        == expected
    )
    plan = allocate(
        pl.from_pandas(firms), pl.from_pandas(pilot), **COLUMNS, n=150, b=1.5
    )
    assert plan.sizes.tolist() == expected
    assert len(plan.draw()) == 150


def test_the_drawn_sample_follows_the_plan_and_keeps_the_frames_columns(firms, pilot):
    plan = allocate(firms.assign(weight=-1), pilot, **COLUMNS, n=150)
    sample = plan.draw(seed=5)
    assert sample.id.is_unique
    assert sample.region.value_counts().to_dict() == plan.sizes.to_dict()
    assert sample.sample_weight.sum() == pytest.approx(600)
    assert (sample.weight == -1).all()
    assert sample.equals(plan.draw(seed=5))
    assert not sample.equals(plan.draw(seed=6))
    mean = estimate(firms, sample, **COLUMNS, method="horvitz_thompson")
    assert mean.estimate["sales"] == pytest.approx(
        sample.sample_weight @ sample.sales / 600
    )
    assert mean.confint().upper["sales"] == pytest.approx(
        mean.estimate["sales"] + stats.t.ppf(0.975, mean.df.item()) * mean.se["sales"]
    )


def test_similar_inputs_share_compiled_code_and_settings_stay_untouched(
    firms, pilot, compilations
):
    allocate(firms, pilot, **COLUMNS, n=150)
    compilations.clear()
    allocate(firms[:570], pilot[:70], **COLUMNS, n=99, b=0.5)
    assert not compilations
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 601}, "n = 601 is above the 600 units"),
        ({"n": 11}, "too small for 3 strata"),
        ({"n": 10.5}, "whole number"),
        ({"n": None}, "exactly one"),
        ({"n": None, "budget": 5}, "below 12"),
        ({"n": None, "target_se": 1e-3, "maximum": 50}, "out of reach"),
        ({"size": "staf"}, "no column 'staf' in the frame. Did you mean 'staff'"),
        (
            {"outcome": "region"},
            "'region' of the pilot has '.*', which is not a number, in row 1",
        ),
        ({"outcome": None}, "needs a pilot"),
        ({"costs": {"East": 1}}, "'NA' is missing from `costs`"),
        ({"costs": -1}, "positive"),
        ({"take_all": ["Zurich"]}, "Did you mean 'Zürich'"),
        ({"minimum": 2}, "exists only from 4"),
        ({"minimum": 30, "maximum": 20}, "minimum of 30 above its maximum of 20"),
        ({"strata": ["region", 9]}, r"Stratum '.*' has \d pilot units"),
        ({"strata": 3, "cuts": [5]}, "Cut on size once"),
        ({"b": "guess"}, "b must be"),
        ({"method": "neymann"}, "Did you mean 'neyman'"),
    ],
)
def test_bad_options_are_named(firms, pilot, options, message):
    with pytest.raises(js.SurveyError, match=message):
        allocate(firms, pilot, **COLUMNS | {"n": 150} | options)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("staff", 0.0, "'staff' of the pilot is 0 in row 4. It must be positive"),
        ("sales", np.nan, "'sales' of the pilot has no value in row 4"),
        ("sales", np.inf, "infinite in row 4"),
        ("region", None, "'region' of the pilot has no value in row 4"),
        ("region", "West", "'West', which the frame lacks, in row 4"),
    ],
)
def test_bad_values_are_located(firms, pilot, column, value, message):
    pilot = pilot.copy()
    pilot.loc[pilot.index[3], column] = value
    with pytest.raises(js.DataError, match=message):
        allocate(firms, pilot, **COLUMNS, n=150)


def compute_grid_posterior(pilot):
    """The marginal posterior of b, by quadrature of the formula in NumPy."""
    grid = np.linspace(-1, 3, 801)
    log_density = 0
    for _, rows in pilot.groupby("region"):
        x, y = rows.staff.to_numpy(), rows.sales.to_numpy()
        w = x ** -grid[:, None]
        rss = w @ y**2 - (w @ (x * y)) ** 2 / (w @ x**2)
        log_density += np.log(w).sum(1) - np.log(w @ x**2) - (len(x) - 1) * np.log(rss)
    density = np.exp((log_density - log_density.max()) / 2)
    return grid, density / density.sum()


def test_the_posterior_of_b_matches_quadrature_and_enters_the_loss(firms, pilot):
    grid, mass = compute_grid_posterior(pilot)
    plan = allocate(firms, pilot, **COLUMNS, n=600, b="estimate")
    fit, mean = plan.exponent, grid @ mass
    sd = np.sqrt((grid - mean) ** 2 @ mass)
    assert abs(fit.estimate["b"] - mean) < 4 * sd / np.sqrt(
        fit.diagnostics.effective_draws
    )
    assert fit.se["b"] == pytest.approx(sd, rel=0.1)

    fixed = COLUMNS | {"n": 90, "minimum": 30, "maximum": 30}
    nodes, weights = grid[::20], mass[::20] / mass[::20].sum()
    variances = [allocate(firms, pilot, **fixed, b=b).expected_se ** 2 for b in nodes]
    averaged = allocate(firms, pilot, **fixed, b="estimate").expected_se ** 2
    assert averaged == pytest.approx(weights @ variances, rel=0.005)


@pytest.mark.slow
def test_intervals_for_b_cover(pilot):
    rng, covered, x = np.random.default_rng(0), [], pilot.staff
    for seed in range(40):
        b = rng.uniform(0, 2)
        data = pilot.assign(sales=3 * x + x ** (b / 2) * rng.normal(size=len(x)))
        lower, upper = fit_exponent(data, **COLUMNS, seed=seed).confint(0.8).loc["b"]
        covered.append(lower < b < upper)
    assert 24 <= sum(covered) <= 39  # all but 0.1% of Binomial(40, 0.8)


def test_b_ignores_strata_that_have_no_residual_variance(pilot):
    exact = pilot.assign(
        sales=pilot.sales.where(pilot.region != "NA", 0.1 * pilot.staff)
    )
    grid, mass = compute_grid_posterior(pilot[pilot.region != "NA"])
    assert fit_exponent(exact, **COLUMNS).estimate["b"] == pytest.approx(
        grid @ mass, abs=0.05
    )
    with pytest.raises(js.DataError, match="cannot be estimated"):
        fit_exponent(pilot.assign(sales=0.1 * pilot.staff), **COLUMNS)


def test_chains_that_disagree_raise():
    from jaxsurvey.core.mcmc import Chains, diagnose

    draws = np.random.default_rng(0).normal(size=(4, 500)) + np.arange(4)[:, None]
    with pytest.raises(js.ConvergenceError, match="R-hat"):
        diagnose(Chains({"b": draws}, np.zeros((4, 500), bool)), "b")


def test_a_sample_is_analysed_in_the_strata_that_it_was_drawn_in(firms, pilot):
    sample = allocate(firms, pilot, **COLUMNS, n=30).draw()
    assert estimate(firms, sample, **COLUMNS).df.item() <= 27
    with pytest.raises(js.DataError, match="that the sample was drawn with"):
        estimate(firms, sample, size="staff", outcome="sales")


def test_intervals_widen_for_skewness_and_leverage_only():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.uniform(1, 2, 4000)})
    frame["y"] = 3 * frame.x + rng.normal(size=4000)
    ordinary = estimate(frame, frame.head(200), size="x", outcome="y")
    assert (ordinary.df.item(), ordinary.interval_factor.item()) == (199, 1)

    frame.loc[0, ["x", "y"]] = 20, 90
    sample = frame.head(12)
    result = estimate(frame, sample, size="x", outcome="y")
    x, residuals = sample.x, sample.y - sample.x * sample.y.sum() / sample.x.sum()
    roots = residuals * frame.x.mean() / x.mean() / np.sqrt(1 - x / x.sum())
    roots *= np.sqrt(1 - 12 / 4000) / 12
    bias = (1 / 12 - 1 / 4000) * residuals.cov(x) * frame.x.mean() / x.mean() ** 2
    second, third, fourth = ((roots**power).sum() for power in (2, 3, 4))
    df = max(1 / (fourth / second**2 + 0.89 * third**2 / second**3), 1)
    margin = stats.t.ppf(0.975, df) * np.sqrt(second + bias**2)
    assert result.confint().upper.item() == pytest.approx(
        result.estimate.item() + margin
    )


def test_the_prediction_interval_of_one_stratum_is_its_posterior_t():
    frame = pd.DataFrame({"x": np.ones(100), "y": np.tile([1.0, -1.0], 50)})
    result = estimate(frame, frame.head(6), size="x", outcome="y", method="prediction")
    scale = np.sqrt(6 / 5 * (94 + 94**2 / 6)) / 100
    assert result.se.item() == pytest.approx(scale * np.sqrt(5 / 3))
    assert result.confint().upper.item() == pytest.approx(stats.t.ppf(0.975, 5) * scale)


def test_a_ratio_whose_bias_accumulates_over_strata_is_refused():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"h": np.arange(3000) % 50, "x": rng.lognormal(3, 0.9, 3000)})
    frame["y"] = 40 + frame.x + 10 * rng.normal(size=3000)
    with pytest.raises(js.DataError, match=r"bias of about .*horvitz_thompson"):
        estimate(frame, frame.head(200), size="x", outcome="y", strata="h")
