"""Analyses for publication, against values from R's survey, mitools and convey."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsurvey as js

NHANES = {"weights": "WTMEC2YR", "strata": "SDMVSTRA", "clusters": "SDMVPSU"}
API_CLUSTERS = {"weights": "pw", "clusters": "dnum", "population": "fpc"}
PBC = {"weights": "w", "strata": "edema"}
EUSILC = {"weights": "person_weight", "strata": "region"}
CHOLESTEROL = "HI_CHOL ~ agecat + RIAGENDR"


@pytest.fixture(scope="module")
def load_case(reference):
    cases = json.loads((reference / "analysis.json").read_text("utf-8"))

    def load(identifier, df="design", **options):
        case = next(case for case in cases if case["id"] == identifier)
        frame = pd.read_csv(reference / case["data"])
        if "hsize" in frame:
            frame["person_weight"] = frame["w"] * frame["hsize"]
        check = partial(assert_allclose, rtol=case["rtol"])
        return js.Design(frame, df=df, **options), case["values"], check

    return load


def fit_binomial(design, formula, **options):
    return js.glm(design, formula, family="binomial", missing="drop", **options)


@pytest.mark.parametrize(("ties", "prefix"), [("breslow", ""), ("efron", "efron_")])
def test_cox_regression(load_case, ties, prefix):
    design, expected, check = load_case("cox_pbc", **PBC)
    fit = js.survival.fit_cox(
        design, "log(bili) + protime + albumin", time="time", event="event", ties=ties
    )
    assert list(fit.estimate.index) == expected["terms"]
    check(fit.estimate, expected[f"{prefix}estimate"])
    check(fit.se, expected[f"{prefix}se"])
    check(fit.df, expected["df_model"])


def test_kaplan_meier(load_case):
    design, expected, check = load_case("km_pbc", df=np.inf, **PBC)
    estimate = partial(
        js.survival.estimate_survival, time="time", event="event", at=expected["times"]
    )
    curve = estimate(design)
    check(curve.estimate, expected["product_limit"])
    check(curve.median, expected["median"])
    check(estimate(design.with_replicates("jackknife")).se, expected["jackknife_se"])
    assert_allclose(curve.se, expected["jackknife_se"], rtol=0.01)

    curve = estimate(design, method="fleming_harrington", interval="log")
    check(curve.estimate, expected["exp_hazard"])
    check(curve.se / curve.estimate, expected["se_hazard"])
    check(curve.confint().T, [expected["lower"], expected["upper"]])


def test_log_rank(load_case):
    design, expected, check = load_case("logrank_pbc", df=np.inf, **PBC)
    test = js.survival.compare_survival(
        design, time="time_untied", event="event", by="trt"
    )
    check(test.estimate, expected["score"])
    check(test.se, expected["se"])
    check(test.statistic, expected["chisq"])
    check(test.pvalue, expected["pvalue"])


def test_predictive_margins(load_case):
    design, expected, check = load_case("margins_nhanes", **NHANES)
    margins = fit_binomial(design, f"{CHOLESTEROL} + C(race)").estimate_margins("race")
    assert list(map(str, margins.estimate.index)) == expected["levels"]
    check(margins.estimate, expected["estimate"])
    check(margins.se, expected["se_joint"])
    ratios = margins.compute_ratios()
    check(ratios.estimate.iloc[0], expected["ratio"])
    # R omits the covariance of the coefficients with the covariates' distribution.
    assert_allclose(ratios.se.iloc[0], expected["ratio_se"], rtol=1e-3)


def test_direct_standardisation(load_case):
    design, expected, check = load_case("standardised_nhanes", **NHANES)
    standard = {"(0,19]": 55901, "(19,39]": 77670, "(39,59]": 72816, "(59,Inf]": 45364}
    result = js.standardize_mean(
        design,
        "HI_CHOL",
        over="agecat",
        standard=standard,
        by="RIAGENDR",
        missing="drop",
    )
    check(result.estimate, expected["estimate"])
    check(result.se, expected["se"])
    difference = result.contrast({2: 1, 1: -1})
    check(difference.estimate, expected["difference"])
    check(difference.se, expected["difference_se"])


def test_two_sample_t(load_case):
    design, expected, check = load_case(
        "ttest_two_sample", weights="pw", clusters="dnum"
    )
    test = js.compare_means(design, "api00", by="comp.imp")
    check(test.estimate, expected["estimate"])
    check(test.statistic, expected["t"])
    check(test.df, expected["df_test"])
    check(test.pvalue, expected["pvalue"])
    check(test.confint().iloc[0], expected["ci95"])


def test_rank_tests(load_case):
    design, expected, check = load_case("rank_wilcoxon", **API_CLUSTERS)
    test = js.compare_ranks(design, "ell", by="comp.imp")
    check(test.estimate, expected["estimate"])
    check(test.df, expected["df_test"])
    check([test.statistic, test.pvalue], [expected["t"], expected["pvalue"]])
    test = js.compare_ranks(design, "ell", by="comp.imp", score="median")
    check(test.statistic, expected["median_t"])
    check(test.pvalue, expected["median_pvalue"])


def test_likelihood_ratio(load_case):
    design, expected, check = load_case("lrt_nhanes", **NHANES)
    fits = [fit_binomial(design, CHOLESTEROL + term) for term in ("+ C(race)", "")]
    test = js.compare_models(*fits)
    check(test.statistic, expected["chisq"])
    check(test.design_effects, expected["lambda"])
    check(test.df[1], expected["denominator_df"])
    assert_allclose(test.pvalue, expected["pvalue_saddlepoint"], rtol=1e-3)
    test = js.compare_models(*fits, method="satterthwaite")
    check(test.pvalue, expected["pvalue_satterthwaite"])


def test_rubins_rules(load_case):
    design, expected, check = load_case(
        "rubin_plausible_values", weights="w", strata="stratum", clusters="school"
    )
    fits = [js.glm(design, f"pv{number} ~ male") for number in range(1, 6)]
    check(fits[0].df, expected["df_complete"])
    pooled = js.pool_imputations(fits)
    check(pooled.estimate, expected["estimate"])
    check(pooled.se, expected["se"])
    check(pooled.missing_information, expected["missing_information"])
    assert (pooled.df < expected["df_small_mitools"]).all()
    assert_allclose(pooled.df, expected["df_small_mitools"], rtol=0.005)

    rubin_df, complete_df = np.array(expected["df_rubin"]), expected["df_complete"]
    observed_df = (1 - np.sqrt(4 / rubin_df)) * complete_df
    observed_df *= (complete_df + 1) / (complete_df + 3)
    check(pooled.df, 1 / (1 / rubin_df + 1 / observed_df))


def test_covariance_and_correlation(load_case):
    design, expected, check = load_case("variance_apiclus1", **API_CLUSTERS)
    covariance = js.estimate_covariance(design, ["api00", "ell"])
    check(covariance.estimate, expected["covariance"])
    check(covariance.se, expected["se"])
    deviation = covariance.apply(lambda values: values["api00", "api00"] ** 0.5)
    check([deviation.estimate, deviation.se], [[expected["sd"]], [expected["sd_se"]]])
    correlation = js.estimate_correlation(design, "api00", "ell")
    check(correlation.estimate, expected["correlation"])
    check(correlation.se, expected["correlation_se"])


def test_gini(load_case):
    design, expected, check = load_case("gini_eusilc", **EUSILC)
    gini = js.estimate_gini(design, "income")
    check(gini.estimate, expected["estimate_eurostat"])
    assert_allclose(gini.se, expected["se"], rtol=1e-3)


def test_poverty_rate(load_case):
    design, expected, check = load_case("poverty_eusilc", **EUSILC)
    income, weights = design.table.get_numbers("income"), design.weights
    deviation = np.sqrt(np.cov(income, aweights=weights, bias=True))
    rate = js.estimate_poverty_rate(
        design, "income", bandwidth=deviation * weights.sum() ** -0.2
    )
    check(rate.estimate, expected["estimate"])
    check(rate.se, expected["se"])
    check(rate.threshold.estimate, expected["threshold"])
    check(rate.threshold.se, expected["threshold_se"])
    assert_allclose(js.estimate_poverty_rate(design, "income").se, rate.se, rtol=0.03)


def test_log_binomial(load_case):
    design, expected, check = load_case("log_binomial_nhanes", **NHANES)
    fit = fit_binomial(design, CHOLESTEROL, link="log")
    check(fit.estimate, expected["estimate"])
    # R uses the expected information. The exact derivative agrees with the jackknife.
    assert_allclose(fit.se, expected["se"], rtol=0.02)
    jackknife = fit_binomial(
        design.with_replicates("jackknife"), CHOLESTEROL, link="log"
    )
    assert_allclose(fit.se.iloc[-1], jackknife.se.iloc[-1], rtol=2e-3)


def test_calibration_constant_within_clusters(load_case):
    design, expected, check = load_case("cluster_constant_apiclus1", **API_CLUSTERS)
    controls = {"stype": {"E": 4421, "H": 755, "M": 1018}}
    calibrated = design.calibrate(controls, constant_within="dnum")
    total, factors = js.total(calibrated, "api00"), calibrated.weights / design.weights
    check(total.estimate, expected["estimate"])
    check(total.se, expected["se"])
    check([factors.min(), factors.max()], expected["factor_range"])
