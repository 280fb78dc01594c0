"""Properties that every analysis for publication shares."""

import pickle
from copy import deepcopy
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsurvey as js

FOLLOW_UP = {"time": "time", "event": "event"}
STANDARD = {"young": 5, "middle": 3, "old": 2}


def fit_logistic(design, terms="x + age"):
    return js.glm(design, f"event ~ {terms}", family="binomial")


BY_DOMAIN = {
    "standardize_mean": lambda d, **by: js.standardize_mean(
        d, "y", over="age", standard=STANDARD, **by
    ),
    "covariance": lambda d, **by: js.estimate_covariance(d, ["x", "y"], **by),
    "correlation": lambda d, **by: js.estimate_correlation(d, "x", "y", **by),
    "gini": lambda d, **by: js.estimate_gini(d, "income", **by),
    "survival": lambda d, **by: js.survival.estimate_survival(
        d, **FOLLOW_UP, at=[2, 6], **by
    ),
}
ANALYSES = BY_DOMAIN | {
    "tabulate": lambda d: js.tabulate(d, "sex", "age", shares="row"),
    "summarize_variables": lambda d: js.summarize_variables(d, ["y", "age"], by="sex"),
    "compare_means": lambda d: js.compare_means(d, "y", by="age"),
    "compare_ranks": lambda d: js.compare_ranks(d, "time", by="sex"),
    "poverty_rate": lambda d: js.estimate_poverty_rate(d, "income"),
    "margins": lambda d: fit_logistic(d).estimate_margins("age"),
    "pool_imputations": lambda d: js.pool_imputations(
        [js.mean(d.assign(score=name), "score") for name in ("y", "y + x / 5")]
    ),
    "cox": lambda d: js.survival.fit_cox(d, "x + sex", **FOLLOW_UP),
    "log_rank": lambda d: js.survival.compare_survival(d, **FOLLOW_UP, by="sex"),
}
each_analysis = pytest.mark.parametrize("name", ANALYSES)


@pytest.fixture(scope="module")
def frame(people):
    random = np.random.default_rng(8)
    return people.assign(
        income=np.exp(people["y"] / 2),
        time=np.ceil(random.exponential(5 * np.exp(-people["x"] / 2))),
        event=1 * (random.logistic(size=len(people)) < 0.5 + people["x"]),
    )


def build_design(frame):
    return js.Design(frame, weights="w", strata="h", clusters="psu")


@pytest.fixture(scope="module")
def design(frame):
    return build_design(frame)


@each_analysis
def test_row_order_and_weight_scale_change_nothing(name, frame, design):
    shuffled = frame.sample(frac=1, random_state=1).assign(w=lambda f: f["w"] / 1e4)
    first, second = ANALYSES[name](design), ANALYSES[name](build_design(shuffled))
    scale = 1e4 if name == "log_rank" else 1  # its score is a weighted total
    assert first.estimate.index.equals(second.estimate.index)
    assert_allclose(second.estimate * scale, first.estimate, rtol=1e-8)
    assert_allclose(second.confint() * scale, first.confint(), rtol=1e-7)


@each_analysis
def test_replicates_agree_with_linearisation_after_weighting(name, frame):
    # A jackknife that moves each cluster's weight by `step` is a finite difference.
    step, count = 1e-5, frame["psu"].nunique()
    columns = {
        f"replicate{psu}": frame["w"] * (1 + step * (frame["psu"] == psu))
        for psu in range(count)
    }
    design = js.Design(frame.assign(**columns), weights="w", clusters="psu")
    replicates = design.with_replicates(
        columns=list(columns), multiplier=count / (count - 1) / step**2
    )
    linearised, replicated = (
        ANALYSES[name](each.calibrate({"x": 300}, size=2400, method="raking"))
        for each in (design, replicates)
    )
    assert_allclose(replicated.estimate, linearised.estimate, rtol=1e-9)
    assert_allclose(replicated.se, linearised.se, rtol=1e-4)


@pytest.mark.parametrize("name", BY_DOMAIN)
def test_domain_equals_subset(name, design):
    by_sex = ANALYSES[name](design, by="sex").to_frame().loc["m"]
    subset = ANALYSES[name](design.subset("sex == 'm'")).to_frame()
    assert_allclose(np.ravel(by_sex), np.ravel(subset), rtol=1e-8)


@each_analysis
def test_result_survives_pickle_and_exports(name, design):
    result = ANALYSES[name](design)
    for copy in (pickle.loads(pickle.dumps(result)), deepcopy(result)):
        pd.testing.assert_frame_equal(copy.to_frame(), result.to_frame())
        pd.testing.assert_frame_equal(copy.cov, result.cov)
        assert copy.to_markdown() == result.to_markdown()
    assert_allclose(np.diag(result.cov), result.se**2)


def test_results_are_scored_in_a_study(frame):
    def analyze(name, y):
        sample = frame.assign(y=y, income=np.exp(y), time=np.ceil(np.exp(y)))
        return ANALYSES[name](build_design(sample))

    names = ["gini", "correlation", "poverty_rate", "log_rank"]
    study = js.simulation.Study(
        generate=lambda key, scenario: jax.random.normal(key, (len(frame),)),
        estimators={n: js.simulation.external(partial(analyze, n)) for n in names},
        truth=0.0,
    )
    rows = js.simulation.run(study, replicates=2, seed=1, progress=False).replicates()
    y = np.asarray(js.simulation.replay(study, 1, seed=1).data)
    columns = ["estimate", "se", "lower", "upper"]
    for name in names:
        stored = rows[rows["estimator"] == name].tail(1)
        assert_allclose(stored[columns], analyze(name, y).to_frame()[columns])


def test_model_comparison_survives_pickle(design):
    test = js.compare_models(fit_logistic(design), fit_logistic(design, "x"))
    assert pickle.loads(pickle.dumps(test)).to_markdown() == test.to_markdown()


@each_analysis
def test_missing_values_are_refused(name, frame):
    incomplete = frame.copy()
    incomplete.loc[6, ["x", "y", "age", "income", "time"]] = None
    with pytest.raises(js.DataError, match="has no value in row 7"):
        ANALYSES[name](build_design(incomplete))
