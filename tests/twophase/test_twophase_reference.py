"""Every case of the reference file for two-phase samples."""

import json

import numpy as np
import pytest

import jaxsurvey as js


def fit_relapse(table, selected="in_phase2", strata="stratum", **options):
    table = table.assign(late=1 * (table.stage > 2), everyone=1)
    design = js.twophase.Design(table, selected=selected, outcome="rel", strata=strata)
    formula = "rel ~ histol_uh + late + age_years + histol_uh:late"
    return js.twophase.fit(formula, design, family="binomial", **options)


def fit_scores(table, **options):
    design = js.twophase.Design(
        table, selected="in_phase2", outcome="y", cuts=[5.005, 8.305]
    )
    return js.twophase.fit("y ~ meals + ell", design, **options)


def collect_values(fit, **extra_values):
    actual = {"coef": fit.parameters.estimate, "loglik": fit.loglik}
    if hasattr(fit, "chances"):
        chances = fit.chances.to_numpy()
        actual["Q"] = 1 - chances[::2]
    if hasattr(fit, "weights"):
        actual["weight_range"] = fit.weights.min(), fit.weights.max()
    return actual | dict.fromkeys(["se", "se_ij"], fit.parameters.se) | extra_values


def fit_as_survey(table):
    fit, rows = fit_relapse(table), len(table)
    second = fit.second_phase_se**2
    return collect_values(
        fit, se_approx=np.sqrt((fit.se**2 - second) * rows / (rows - 1) + second)
    )


def build_calibrated_case(calibration):
    options = {"auxiliaries": "age_years + age_years:rel", "errors": "r_survey"}
    return lambda t: collect_values(
        fit_relapse(t, method="calibrated", calibration=calibration, **options)
    )


def fit_case_control(table):
    naive = fit_relapse(table, "in_cc", None, method="complete")
    fit = fit_relapse(table, "in_cc", None, method="conditional")
    return collect_values(fit, coef_naive=naive.estimate, se_naive=naive.se)


def fit_with_missing_values(table):
    x_only = table.snum % 20 == 0
    table = table.assign(
        y=table.y.mask(x_only), in_phase2=x_only | (table.in_phase2 == 1)
    )
    return collect_values(fit_scores(table, method="profile"))


KNOWN = {"method": "conditional", "probabilities": "known"}
CASES = {
    "nwtco_full_cohort": lambda t: collect_values(
        fit_relapse(t, "everyone", method="complete")
    ),
    "nwtco_weighted_survey": fit_as_survey,
    "nwtco_weighted_osdesign": lambda t: collect_values(
        fit_relapse(t, errors="jackknife")
    ),
    "nwtco_conditional": lambda t: collect_values(
        fit_relapse(t, method="conditional"),
        se_known_fractions=fit_relapse(t, **KNOWN).se,
    ),
    "nwtco_ml_logit": lambda t: collect_values(fit_relapse(t, method="profile")),
    "nwtco_ml_osdesign": lambda t: collect_values(fit_relapse(t, method="profile")),
    "nwtco_ml_probit": lambda t: collect_values(
        fit_relapse(t, method="profile", link="probit")
    ),
    "nwtco_calibrated_linear": build_calibrated_case("linear"),
    "nwtco_calibrated_raking": build_calibrated_case("raking"),
    "nwtco_case_control": fit_case_control,
    "ods_weighted": lambda t: collect_values(fit_scores(t, errors="jackknife")),
    "ods_conditional": lambda t: collect_values(
        fit_scores(t, method="conditional", errors="jackknife"),
        se_hess=fit_scores(t, **KNOWN).parameters.se,
    ),
    "ods_weaver_zhou": lambda t: collect_values(fit_scores(t, method="estimated")),
    "ods_profile_strata_only": lambda t: collect_values(
        fit_scores(t, method="profile", phase_one="counts")
    ),
    "ods_profile_ml": lambda t: collect_values(fit_scores(t, method="profile")),
    "ods_missing_x_and_y": fit_with_missing_values,
}


@pytest.mark.parametrize("name", CASES)
def test_reference_case(name, reference):
    cases = json.loads((reference / "twophase.json").read_text())
    assert [case["id"] for case in cases] == list(CASES)
    case = cases[list(CASES).index(name)]
    actual = CASES[name](js.read(reference / case["data"]))
    for key, expected in case["values"].items():
        np.testing.assert_allclose(
            actual[key], expected, rtol=case["rtol"], err_msg=key
        )
