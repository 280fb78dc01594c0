"""Every case of the reference file for small areas."""

import json

import numpy as np
import pytest
from scipy.stats import chi2

import jaxsurvey as js

COLUMNS = {
    "CountyIndex": "County",
    "MeanCornPixPerSeg": "CornPix",
    "MeanSoyBeansPixPerSeg": "SoyBeansPix",
}


def fit_milk(table, factor=1, **options):
    table = table.assign(D=factor * table.SD**2)
    return js.smallarea.fay_herriot("yi ~ C(MajorArea)", table, variance="D", **options)


def fit_corn(table, directory, **options):
    means = js.read(directory / "cornsoybeanmeans.csv").rename(columns=COLUMNS)
    formula = "CornHec ~ CornPix + SoyBeansPix"
    return js.smallarea.nested_error(
        formula, table, area="County", means=means, **options
    )


def collect_values(fit):
    actual = {
        "beta": fit.estimate,
        "beta_se": fit.se,
        "loglik": fit.loglik,
        "u": fit.effects,
    }
    actual |= dict.fromkeys(["A", "s2u"], fit.variances["area"])
    actual |= dict.fromkeys(["eblup", "pred", "predictor"], fit.areas.prediction)
    actual |= dict.fromkeys(["g1", "conditional_variance"], fit.conditional_variances)
    return actual | {"s2e": fit.variances.get("residual"), "mse": fit.areas.mse}


def build_milk_case(factor=1, **options):
    return lambda table, _: collect_values(fit_milk(table, factor, **options))


def collect_mse_terms(table, directory):
    fit = fit_corn(table, directory)
    means = (
        js.read(directory / "cornsoybeanmeans.csv")
        .rename(columns=COLUMNS)
        .assign(Intercept=1)
    )
    sample_means = (
        table.assign(Intercept=1).groupby("County")[fit.estimate.index].mean()
    )
    gamma = 1 - fit.conditional_variances / fit.variances["area"]
    contrast = means.set_index("County")[sample_means.columns] - sample_means.mul(
        gamma, axis=0
    )
    second = (contrast @ fit.cov * contrast).sum(axis=1)
    return collect_values(fit) | {
        "g2": second,
        "g3": (fit.areas.mse - fit.conditional_variances - second) / 2,
    }


def collect_censored_values(table, directory):
    fit = fit_milk(table, censored_below=0.7)
    counts = fit.censoring_test(replicates=2).table.sum()
    actual = {"n_censored": counts.censored, "expected_n_censored": counts.expected}
    return collect_values(fit) | actual | {"A_se": fit.components.se}


def collect_test_values(fit):
    test = fit.variance_test()
    return collect_values(fit) | {
        "restricted_loglik": -fit.deviance / 2,
        "restricted_loglik_null": -(fit.deviance + test.statistic) / 2,
        "rlrt": test.statistic,
        "p_mixture": chi2.sf(test.statistic, 1) / 2,
        "prob_zero": (test.null == 0).mean(),
        "q95": np.quantile(test.null, 0.95),
        "p_exact": test.pvalue,
    }


def collect_imputed_values(table, directory):
    large = js.Design(js.read(directory / "jvs.csv"), weights="weight")
    fit = js.smallarea.integrate(
        "single_shift ~ private + size",
        table,
        large,
        area="region",
        adjusted=False,
        replicates=2,
    )
    return {
        "beta": fit.estimate,
        "s2v": fit.variances,
        "loglik": fit.loglik,
        "estimate": fit.areas.prediction,
    }


CASES = {
    "fh_milk_reml": build_milk_case(),
    "fh_milk_ml": build_milk_case(method="ml"),
    "fh_milk_moment": build_milk_case(method="moments"),
    "fh_milk_boundary": build_milk_case(4),
    "bhf_corn_reml": lambda t, f: collect_values(fit_corn(t, f, size="PopnSegments")),
    "bhf_corn_ml": lambda t, f: collect_values(
        fit_corn(t, f, size="PopnSegments", method="ml")
    ),
    "bhf_corn_prasad_rao": collect_mse_terms,
    "fh_milk_left_censored": collect_censored_values,
    "rlrt_milk": lambda t, f: collect_test_values(fit_milk(t)),
    "rlrt_milk_weak": lambda t, f: collect_test_values(fit_milk(t, 1.5)),
    "rlrt_corn": lambda t, f: collect_test_values(fit_corn(t, f)),
    "rlrt_milk_null_law": lambda t, f: collect_test_values(fit_milk(t)),
    "rlrt_corn_null_law": lambda t, f: collect_test_values(fit_corn(t, f)),
    "imputed_area_proportions": collect_imputed_values,
}


@pytest.mark.parametrize("name", CASES)
def test_reference_case(name, reference):
    cases = json.loads((reference / "smallarea.json").read_text())
    assert [case["id"] for case in cases] == list(CASES)
    case = cases[list(CASES).index(name)]
    actual = CASES[name](js.read(reference / case["data"][0]), reference / "data")
    for key, expected in case["values"].items():
        expected = list(expected.values()) if isinstance(expected, dict) else expected
        np.testing.assert_allclose(
            np.ravel(actual[key]), np.ravel(expected), rtol=case["rtol"], err_msg=key
        )
