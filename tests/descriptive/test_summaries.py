"""Shares of many levels, counts, and results that are derived from others."""

import copy
import dataclasses
import multiprocessing
import pickle
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import jaxsurvey as js
from jaxsurvey.descriptive import ratio_blocks


def test_a_level_counts_its_own_rows(survey, people):
    shares = js.proportion(survey, "age", by="sex")
    assert shares.count.to_dict() == people.groupby(["sex", "age"]).size().to_dict()
    subset = js.proportion(survey.subset("age != 'old'"), "age")
    assert list(subset.estimate.index) == ["middle", "young"]
    assert js.total(survey, by="sex").estimate.tolist() == approx(
        people.groupby("sex").w.sum().tolist()
    )


@pytest.mark.parametrize("estimator", [js.mean, js.total])
@pytest.mark.parametrize("replicated", [False, True])
def test_coded_levels_equal_their_indicators(
    weighted, monkeypatch, estimator, replicated
):
    design = weighted.with_replicates("fay") if replicated else weighted

    def compute_figures():
        result = estimator(design, ["y", "C(h)"], by="sex")
        contrast = result.contrast({("f", "C(h)=1"): 1, ("m", "C(h)=2"): -1})
        frames = result.to_frame(), contrast.to_frame(), result.cov
        return np.concatenate([frame.to_numpy().ravel() for frame in frames])

    expected = compute_figures()
    monkeypatch.setattr(ratio_blocks, "_MAX_DENSE_LEVEL_VALUES", 0)
    assert compute_figures() == approx(expected, rel=1e-8, abs=1e-12, nan_ok=True)


def test_shares_of_many_levels_need_no_rows_by_levels_array():
    code = np.random.default_rng(1).integers(300, size=30_000)
    design = js.Design({"code": code})
    js.proportion(design, "code")
    tracemalloc.start()
    shares = js.proportion(design, "code").to_frame()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    p = np.bincount(code) / len(code)
    assert shares.se.to_numpy() == approx(np.sqrt(p * (1 - p) / (len(code) - 1)))
    assert peak_bytes < 8 * 300 * len(code) / 4


def test_quantiles_of_several_variables_are_those_of_each(survey):
    both = js.quantile(survey, ["x", "y"], [0.25, 0.5], by="sex").to_frame()
    alone = js.quantile(survey, "y", [0.25, 0.5], by="sex").to_frame()
    assert both.xs("y", level=1).to_numpy() == approx(alone.to_numpy())


def test_contrasts_have_tests_and_ratios_have_transformed_limits(survey):
    means = js.mean(survey, "y", by="age")
    rows = {"old": {"old": 1, "young": -1}, "middle": {"middle": 1, "young": -1}}
    contrasts = means.contrast(rows)
    t = contrasts.estimate / contrasts.se
    assert contrasts.pvalue.to_numpy() == approx(2 * stats.t.sf(abs(t), contrasts.df))
    from_frame = means.contrast(pd.DataFrame(rows).T.fillna(0))
    pd.testing.assert_frame_equal(from_frame.to_frame(), contrasts.to_frame())
    ratios = contrasts.exponentiate()
    assert ratios.confint(0.9).to_numpy() == approx(np.exp(contrasts.confint(0.9)))
    assert ratios.pvalue.tolist() == contrasts.pvalue.tolist()
    assert ratios.se.to_numpy() == approx(ratios.estimate * contrasts.se)
    with pytest.raises(js.SurveyError, match="coefficient of 'old' must be a number"):
        means.contrast({"old": np.nan})


def test_derived_estimates_compile_nothing(weighted, compilations):
    means = js.mean(weighted, "y", by="sex")
    compilations.clear()
    ratio = means.apply(lambda e: jnp.log(e["m"] / e["f"]))
    gradient = {"m": 1 / means.estimate["m"], "f": -1 / means.estimate["f"]}
    assert ratio.se.item() == approx(means.contrast(gradient).se.item())
    assert not compilations


@dataclasses.dataclass
class ShiftedNormal:
    shift: np.ndarray

    def __call__(self, mean, y):
        return -((y + self.shift[0] - mean) ** 2)


def test_a_dataclass_is_a_likelihood(survey):
    likelihood, mean = ShiftedNormal(np.ones(1)), js.mean(survey, "y").estimate.item()
    for shift in (1.0, 5.0):
        likelihood.shift[0] = shift
        fit = js.maximize(likelihood, 0, survey, columns=["y"])
        assert fit.estimate.item() == approx(mean + shift)


def compute_figures(result):
    return result.to_frame().to_numpy().tobytes(), result.notes


RESULTS = {
    "mean": lambda d: js.mean(d, ["y", "age"], by="sex"),
    "quantile": lambda d: js.quantile(d, "y"),
    "apply": lambda d: js.mean(d, "y", by="sex").apply(lambda e: e["m"] / e["f"]),
    "glm": lambda d: js.glm(d, "y ~ x").exponentiate(),
    "chisq_test": lambda d: js.chisq_test(d, "sex", "age"),
    "solve": lambda d: js.solve(lambda m, y: y - m, 0, d, columns=["y"]),
    "diagnose": lambda d: d.diagnose(),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_survive_pickle_and_deepcopy(weighted, name):
    result = RESULTS[name](weighted)
    copies = pickle.loads(pickle.dumps(result)), copy.deepcopy(result)
    for each in copies:
        assert compute_figures(each) == compute_figures(result)
        if hasattr(result, "cov"):
            pd.testing.assert_frame_equal(each.cov, result.cov, check_exact=True)


@pytest.mark.parametrize("method", [None, "jackknife", "fay", "bootstrap"])
def test_designs_survive_pickle_and_deepcopy(survey, method):
    design = (survey.with_replicates(method) if method else survey).subset("x > -1")
    for each in pickle.loads(pickle.dumps(design)), copy.deepcopy(design):
        assert compute_figures(js.mean(each, "y")) == compute_figures(
            js.mean(design, "y")
        )
        assert each.arrays.weights.dtype == np.float64


@pytest.mark.slow
def test_other_results_and_a_spawned_pool_keep_double_precision(survey, weighted):
    def loglik(mean, y):
        return -((y - mean) ** 2)

    results = [
        js.empirical_likelihood(survey, "y"),
        js.cell_frequency_test(js.glm(survey, "y ~ x")),
        js.nonresponse_cells(survey, "y", responded="answered", formula="x", cells=[2]),
        js.maximize(loglik, 0, survey, columns=["y"], solver="lbfgs"),
    ]
    for result in results:
        restored = pickle.loads(pickle.dumps(result))
        assert compute_figures(restored) == compute_figures(result)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        remote = pool.apply(js.mean, (weighted, "y"))
    expected = js.mean(weighted, "y").to_frame().to_numpy()
    assert remote.to_frame().to_numpy() == approx(expected, rel=1e-12)
