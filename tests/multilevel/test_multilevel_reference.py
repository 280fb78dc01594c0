"""Every case of the reference file for multilevel models."""

import json

import numpy as np
import pytest
from scipy import stats

import jaxsurvey as js

SLEEP = {"formula": "Reaction ~ Days", "cluster": "Subject", "errors": "model"}
API = {"formula": "api00 ~ ell + meals + mobility", "cluster": "dnum"}
API_WEIGHTED = API | {"cluster_weights": "w2", "unit_weights": "w1"}
READING = {
    "formula": "pass_read ~ female + I((isei - 50) / 10) + college + test_lang",
    "cluster": "id_school",
    "family": "binomial",
}
PISA = {
    "formula": "isei ~ female + high_school + college + one_for + both_for + test_lang",
    "cluster": "id_school",
    "cluster_weights": "wnrschbw",
    "overall_weights": "w_fstuwt",
}
SHORT, SLOPE = PISA | {"formula": "isei ~ female + college"}, "I((meals - 40) / 10)"
STATED = API_WEIGHTED | {
    "method": "h_likelihood",
    "form": "stated",
    "correlation": "exchangeable",
    "position": "cnum",
    "rho": 0.3,
    "errors": "model",
}
CASES = {
    "sleep_ri_ml": SLEEP,
    "sleep_rs_ml": SLEEP | {"random": "Days"},
    "sleep_rs_reml": SLEEP | {"random": "Days", "reml": True},
    "api_ri_ml": API | {"errors": "model"},
    "pisa_logit_laplace": READING | {"nodes": 1, "errors": "model"},
    "pisa_logit_agq25": READING | {"nodes": 25, "errors": "model"},
    "api_pml_none": API_WEIGHTED | {"scaling": "none"},
    "api_pml_size": API_WEIGHTED,
    "api_pml_slope_size": API_WEIGHTED
    | {"formula": f"api00 ~ {SLOPE}", "random": SLOPE},
    "pisa_pml_linear_none": PISA | {"scaling": "none"},
    "pisa_pml_linear_size": PISA,
    "pisa_pml_linear_effective": PISA | {"scaling": "effective"},
    "pisa_pml_slope_boundary": SHORT | {"random": "1 + college"},
    "pisa_pml_logit_size": PISA | READING | {"nodes": 25},
    "pisa_pml_logit_none": PISA | READING | {"nodes": 25, "scaling": "none"},
    "api_hlik_fixed_dispersion": STATED
    | {"variances": {"Intercept": 8000, "residual": 1500}},
    "api_hlik_adjusted_profile": STATED,
}


def evaluate_h_at_mode(fit, table):
    """Evaluate the h-likelihood itself, which no fit needs."""
    v, county = fit.effects.Intercept, table.groupby("dnum").cnum.first().to_numpy()
    sigma = 8000 * (0.7 * np.eye(len(v)) + 0.3 * (county[:, None] == county))
    mean = table.assign(Intercept=1)[
        fit.estimate.index
    ] @ fit.estimate + table.dnum.map(v)
    rows = stats.norm.logpdf(table.api00, mean, np.sqrt(1500))
    return table.w1 * table.w2 @ rows + stats.multivariate_normal.logpdf(v, cov=sigma)


@pytest.mark.parametrize("name", CASES)
def test_reference_case(name, reference):
    cases = json.loads((reference / "multilevel.json").read_text())
    cases = {case["id"]: case for case in cases}
    assert set(cases) == {*CASES, "pisa_kpl_linear"}
    case = cases[name]
    table = js.read(reference / case["data"])
    fit = js.multilevel.fit(data=table, **CASES[name])
    assert fit.on_boundary == ("boundary" in name)
    actual = {
        "coef": fit.estimate,
        "vars": fit.variances,
        "se_vars_full": fit.components.se,
    }
    actual |= dict.fromkeys(["se", "se_full"], fit.se)
    actual |= dict.fromkeys(["loglik", "p_beta_v"], fit.loglik)
    actual |= dict.fromkeys(["re_first5", "v_first5"], fit.effects[:5])
    if "se_block" in case["values"]:
        block = js.multilevel.fit(data=table, **CASES[name], errors="block")
        actual |= {"se_block": block.se, "se_vars_block": block.components.se}
    if "h" in case["values"]:
        actual |= {
            "p_v": fit.loglik - fit.adjustment,
            "pred_sd_first5": fit.effects_se[:5],
        }
        actual["h"] = evaluate_h_at_mode(fit, table)
    for key, expected in case["values"].items():
        np.testing.assert_allclose(
            np.ravel(actual[key]), np.ravel(expected), rtol=case["rtol"], err_msg=key
        )


def iterate_em_in_numpy(table):
    """Run the EM of `pisa_kpl_linear` on rows, with centred columns and a pooled
    unit variance. The case's own values belong to the form without those two."""
    cluster = np.unique(table.id_school, return_inverse=True)[1]
    overall, y = table.w_fstuwt.to_numpy(), table.isei.to_numpy()
    sizes = np.bincount(cluster)
    cluster_weights = np.bincount(cluster, table.wnrschbw) / sizes
    shares = overall / np.bincount(cluster, overall)[cluster]
    inverse_sizes = np.bincount(cluster, shares**2)
    x = table[["female", "college"]].to_numpy(float)
    centres = np.average(x, 0, overall)
    x = x - centres
    slopes, mean, tau2 = np.zeros(2), y.mean(), y.var()
    for _ in range(500):
        residuals = y - x @ slopes
        direct = np.bincount(cluster, shares * residuals)
        squares = np.bincount(cluster, (shares * (residuals - direct[cluster])) ** 2)
        pooled = cluster_weights @ (squares * sizes / inverse_sizes)
        variances = pooled / (cluster_weights @ (sizes - 1)) * inverse_sizes
        shrinkage = tau2 / (tau2 + variances)
        levels, conditional = mean + shrinkage * (direct - mean), shrinkage * variances
        target = y - levels[cluster]
        slopes = np.linalg.solve(x.T * overall @ x, x.T * overall @ target)
        mean = np.average(levels, weights=cluster_weights)
        tau2 = np.average((levels - mean) ** 2 + conditional, weights=cluster_weights)
    squares = (target - x @ slopes) ** 2 + conditional[cluster]
    shift = centres @ slopes
    values = [mean - shift, *slopes, tau2, np.average(squares, weights=overall)]
    return values, direct - shift, variances, levels - mean


def test_em_matches_an_independent_computation(reference):
    table = js.read(reference / "data" / "pisa2000_us.csv")
    fit = js.multilevel.fit(data=table, **SHORT, method="em")
    actual = (
        [*fit.estimate, *fit.variances],
        *fit.direct.T.values,
        fit.effects.Intercept,
    )
    for values, expected in zip(actual, iterate_em_in_numpy(table), strict=True):
        np.testing.assert_allclose(values, expected, rtol=1e-6)
