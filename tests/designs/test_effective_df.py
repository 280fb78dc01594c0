"""Satterthwaite's degrees of freedom, and the degrees of freedom of derived results."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import linalg, stats

import jaxsurvey as js
from jaxsurvey.designs.satterthwaite import (
    compute_effective_df,
    compute_variance_moments,
)
from jaxsurvey.designs.variance_components import Source

LAYOUT = {"weights": "w", "strata": "h", "clusters": "psu"}


@pytest.fixture(scope="module")
def villages():
    """60 clusters of 4 rows in 30 strata; `four` marks one in each of 4 strata."""
    random, psu = np.random.default_rng(4), np.arange(240) // 4
    return pd.DataFrame(
        {
            "psu": psu,
            "h": psu // 2,
            "w": 10.0,
            "four": 1 * np.isin(psu, [0, 10, 21, 33]),
            "x": random.normal(size=240),
            "y": random.normal(size=240) + random.normal(size=60)[psu] / 3,
        }
    )


def test_the_moments_are_those_of_the_quadratic_form():
    """Equal clusters, of which 5 of 12 carry a mean, against dense matrices."""
    stratum, weights = np.arange(12) // 2, 1.0 * np.isin(np.arange(12), [0, 1, 2, 5, 9])
    source = Source(None, stratum, np.full(12, 2.0), np.full(6, 0.5))
    z = weights * np.array([1, -1, 2, 0, 0, -3, 0, 0, 0, 1, 0, 0.0])
    df, bias = compute_variance_moments([source], weights, z[None], weights[None])
    form = 2 * linalg.block_diag(*[np.eye(2) - 0.5] * 6)
    product = form @ (np.diag(weights) - np.outer(weights, weights) / 5)
    assert bias.item() == approx(np.trace(product) / 5)
    assert df.item() == approx(np.trace(product) ** 2 / np.trace(product @ product))


def test_a_bias_is_folded_into_the_df():
    df = compute_effective_df(np.array([3.0, 200.0]), np.array([0.75, 0.85]))
    expected = stats.t.ppf(0.975, [3, 200]) / np.sqrt([0.75, 0.85])
    assert stats.t.ppf(0.975, df) == approx(expected, rel=1e-5)


def test_the_count_is_kept_unless_the_interval_changes_enough():
    effective = np.array([10.2, 9.9, 30.0, 30.0, 30.0])
    count = np.array([16, 16, 9, 2, 0])
    assert compute_effective_df(effective, 1.0, count) == approx([16, 9.9, 9, 30, 30])


@pytest.mark.usefixtures("x64")
def test_the_df_are_the_same_under_vmap(villages):
    y = np.random.default_rng(1).lognormal(size=(3, 240))
    weights = 1.0 * villages.four.to_numpy() + 0.1
    z = weights * (y - (y @ weights / weights.sum())[:, None])
    source = js.Design(villages, **LAYOUT).stages[0].split(None, 1).unpadded_source

    def compute_df(z):
        moments = compute_variance_moments(
            [source], weights, z, allow_for_skewness=True
        )
        return compute_effective_df(*moments, 30.0)

    expected = compute_df(z)
    assert (expected < 10).all()
    assert jax.jit(jax.vmap(compute_df))(z[:, None])[:, 0] == approx(
        expected, rel=1e-10
    )


def test_four_clusters_give_about_three_df_and_the_usual_error(villages):
    effective, counted = (
        js.Design(villages, **LAYOUT, df=df) for df in ("effective", "design")
    )
    mean, usual = (js.mean(design, "y", by="four") for design in (effective, counted))
    assert usual.df.tolist() == [26, 0]
    assert mean.df[0] == 26
    assert mean.se.tolist() == usual.se.tolist()
    assert stats.t.ppf(0.975, mean.df[1]) == approx(
        stats.t.ppf(0.975, 3) / np.sqrt(3 / 4), rel=1e-5
    )
    assert js.mean(effective.subset("four == 1"), "y").df.item() == approx(mean.df[1])
    fit = js.glm(effective, "y ~ four + x")
    assert fit.df["x"] == 28
    for result in (
        fit.df["four"],
        fit.contrast({"four": 2}).df.item(),
        fit.predict({"four": [1], "x": [0.0]}).df.item(),
        mean.contrast({1: 1, 0: -1}).df.item(),
        mean.apply(lambda e: jnp.exp(e[1])).df.item(),
        js.quantile(effective, "y", by="four").df[1],
    ):
        assert 2 < result < 4
    assert js.chisq_test(effective, "four", "x > 0").df[1] == approx(30)


def test_a_number_sets_the_df(villages):
    design = js.Design(villages, **LAYOUT, df=7)
    by_four = js.mean(design, "y", by="four")
    assert by_four.df.tolist() == js.glm(design, "y ~ x").df.tolist() == [7, 7]
    assert by_four.contrast({1: 1, 0: -1}).df.item() == 7
    for invalid in ("satterthwaite", 0, None):
        with pytest.raises(js.SurveyError, match="df"):
            js.Design(villages, df=invalid)


def test_a_producers_columns_reveal_the_clusters(villages):
    signs = linalg.hadamard(32)[:, villages.h + 1] * (villages.psu.to_numpy() % 2 - 0.5)
    frame = villages.assign(**{f"r{r}": 10 * (1 + row) for r, row in enumerate(signs)})
    design = js.Design(frame, weights="w").with_replicates("fay", columns=r"r\d+")
    df = js.mean(design, "y", by="four").df
    assert df[0] == 31
    assert 2 < df[1] < 3


def test_more_coefficients_than_design_df_have_intervals(survey):
    formula = "y ~ x * sex * age"
    fit = js.glm(survey, formula)
    assert len(fit.estimate) > survey.df
    assert fit.df.between(1, 2 * survey.df).all()
    assert fit.to_frame().notna().all(axis=None)


@pytest.mark.filterwarnings("ignore:.* weights are negative")
def test_calibration_leverage_widens_the_interval_and_leaves_the_error():
    random = np.random.default_rng(1)
    columns = {f"x{j}": 1.0 * (random.random(200) < 0.3) for j in range(30)}
    controls, columns["y"] = dict.fromkeys(columns, 60.0), random.normal(size=200)
    effective, usual = (
        js.mean(js.Design(columns, df=df).calibrate(controls, size=200), "y")
        for df in ("effective", "design")
    )
    assert effective.se.item() == usual.se.item()
    widening = np.ptp(effective.confint().to_numpy()) / np.ptp(
        usual.confint().to_numpy()
    )
    # The rows with large calibrated weights have more than the average leverage.
    assert (1 - 30 / 200) ** -0.5 < widening < (1 - 2 * 30 / 200) ** -0.5


@pytest.mark.parametrize("by", ["SDMVSTRA", ["SDMVSTRA", "SDMVPSU"]])
def test_a_sum_of_domain_totals_is_the_total(reference, by):
    layout = {"weights": "WTMEC2YR", "strata": "SDMVSTRA", "clusters": "SDMVPSU"}
    design = js.Design(js.read(reference / "data" / "nhanes.csv"), **layout)
    parts = js.total(design, "HI_CHOL", by=by, missing="drop")
    combined = parts.contrast(dict.fromkeys(parts.estimate.index, 1))
    assert combined.df.item() == 16
    assert combined.confint().iloc[0].tolist() == approx([24.35e6, 32.92e6], rel=2e-4)


def test_independent_domains_add_their_df(people):
    stacked = pd.concat([people.assign(year=1), people.assign(year=2, h=people.h + 8)])
    totals = js.total(js.Design(stacked, **LAYOUT, df="design"), "y", by="year")
    assert totals.df.tolist() == [8, 8]
    assert totals.contrast({2: 1, 1: -1}).df.item() == 16


def test_a_mean_in_one_cluster_spoils_only_contrasts_that_depend_on_it(survey, people):
    means = js.mean(survey, "y", by=np.minimum(people.psu, 1).rename("rest"))
    assert means.contrast({1: 1, 0: -1}).se.isna().all()
    assert means.contrast({1: 15 / 16, 0: 1 / 16}).confint().notna().all(axis=None)


def compute_all_df(frame):
    design = js.Design(frame, **LAYOUT)
    means = js.mean(design, "y", by="four")
    results = means, means.contrast({1: 1, 0: -1}), js.glm(design, "y ~ four + x")
    return np.concatenate([result.df for result in results])[[0, 1, 2, 4, 5]]


@pytest.mark.parametrize("seed", range(3))
def test_order_labels_shifts_and_scales_change_no_df(villages, seed):
    random = np.random.default_rng(seed)
    frame = villages.assign(w=random.lognormal(size=240), y=np.exp(villages.y))
    scale = 10.0 ** random.integers(-60, 60)
    changed = frame.assign(
        w=frame.w * 1e7,
        y=scale * (frame.y - 50),
        x=2019 + 3 * frame.x,
        h=random.permutation(30)[frame.h].astype(str),
        psu=frame.psu % 2,
    ).sample(frac=1, random_state=random)
    expected = compute_all_df(frame)
    assert (expected % 1 != 0).sum() >= 3
    assert compute_all_df(changed) == approx(expected, rel=1e-7)
