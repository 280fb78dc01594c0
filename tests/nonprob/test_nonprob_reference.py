"""Every case of the reference file for nonprobability samples."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import jaxsurvey as js

X, Y = "region + private + nace + size", "single_shift"


def convert_names_to_r(values):
    def convert_name(name):
        return re.sub(r"\[T\.(.*)\]", r"\1", name).replace("Intercept", "(Intercept)")

    return values.rename(convert_name).to_dict()


def split_variance(result, scale=1):
    estimate, se, reference_se = (
        each.item() / scale
        for each in (result.estimate, result.se, result.reference_se)
    )
    volunteer_se = np.sqrt(se**2 - reference_se**2)
    return {
        "mean": estimate,
        "se": se,
        "se_nonprob_part": volunteer_se,
        "se_reference_part": reference_se,
    }


class Cases:
    def __init__(self, directory):
        self.admin, jvs = (
            js.read(directory / "admin.csv"),
            js.read(directory / "jvs.csv"),
        )
        self.rates = 1 / jvs.groupby("size").weight.mean()
        for table in (self.admin, jvs):
            table["rate"] = table["size"].map(self.rates)
        self.survey = js.Design(jvs, weights="weight", strata="size")
        totals = js.read(directory / "jvs_totals.csv").set_index("term").total
        names = totals.index.str.replace(
            r"^(region|nace|size)(.*)", r"\1[T.\2]", regex=True
        )
        self.totals = dict(zip(names.str.strip("()"), totals, strict=True))

    def fit(self, method, formula=X, **options):
        options = {"reference": self.survey, "method": method} | options
        return js.nonprob.fit(formula, self.admin, **options)

    def estimate_weighted(self, method, **options):
        fit = self.fit(method, **options)
        actual = split_variance(js.mean(fit.design, Y))
        if method == "pseudo":
            horvitz_thompson = js.nonprob.mean(Y, fit, form="horvitz_thompson")
            actual |= {
                "mean_refN": horvitz_thompson.estimate,
                "se_refN": horvitz_thompson.se,
            }
        if fit.reference_model is not None:
            actual["gamma"] = convert_names_to_r(fit.reference_model)
        return actual | {
            "coef": convert_names_to_r(fit.estimate),
            "coef_se": convert_names_to_r(fit.se),
            "sum_weights": fit.population_size,
            "max_pi": fit.probability.max(),
            "n_pi_above_1": fit.above_one,
            "loglik": fit.loglik,
            "pi_r": self.rates.to_dict(),
        }

    def estimate_imputed(self, **options):
        options = {"reference": self.survey} | options
        actual = js.nonprob.impute(f"{Y} ~ {X}", self.admin, **options)
        return split_variance(actual) | {
            "beta": convert_names_to_r(actual.coefficients)
        }

    def estimate_robust(self, method):
        fit, options = self.fit(method), {"family": "binomial"}
        actual = split_variance(js.nonprob.doubly_robust(f"{Y} ~ {X}", fit, **options))
        imputed = self.estimate_imputed(**options)["mean"]
        actual |= {
            "imputation_term": imputed,
            "residual_term": actual["mean"] - imputed,
        }
        if method == "pseudo":
            options["form"] = "horvitz_thompson"
            horvitz_thompson = js.nonprob.doubly_robust(f"{Y} ~ {X}", fit, **options)
            actual["mean_refN"] = horvitz_thompson.estimate
        return actual

    def compute_aic(self, formula):
        fit = self.fit("pseudo", formula)
        q = len(fit.estimate)
        penalty = fit.aic / 2 + fit.loglik - q
        return {
            "q": q,
            "loglik": fit.loglik,
            "design_penalty": penalty,
            "pseudo_aic": fit.aic,
        }

    def estimate_empirical(self):
        fit = self.fit("pseudo")
        actual = js.nonprob.empirical_likelihood(Y, fit)
        p = actual.weights / actual.weights.sum()
        return split_variance(actual) | {
            "W": p @ fit.probability,
            "sum_log_np": np.log(len(p) * p).sum(),
            "min_weight": actual.weights.min(),
            "max_weight": actual.weights.max(),
        }


def compute_weighted_ilr(directory):
    """Solve the stacked equations for (gamma, theta, mean) in plain NumPy."""
    admin, jvs = (pd.read_csv(directory / f"{name}.csv") for name in ("admin", "jvs"))
    stacked = pd.concat([admin, jvs])[["region", "private", "nace", "size"]]
    dummies = pd.get_dummies(
        stacked, columns=["region", "nace", "size"], drop_first=True
    )
    names = ["region", "private", "nace", "size"]
    dummies = pd.concat([dummies.filter(regex=f"^{name}") for name in names], axis=1)
    x = np.c_[np.ones(len(stacked)), dummies.to_numpy(float)]
    xc, xr, p = x[: len(admin)], x[len(admin) :], x.shape[1]
    w, y = jvs.weight.to_numpy(), admin[Y].to_numpy(float)

    def compute_terms(parameters):
        gamma, theta, mean = np.split(parameters, [p, 2 * p])
        qc, qr = (1 / (1 + np.exp(each @ gamma)) for each in (xc, xr))
        pc, pr = (1 / (1 + np.exp(-each @ theta)) for each in (xc, xr))
        a, b = (1 - pc) * qc / (pc + qc), w * qr * pr * (1 - pr) / (pr + qr)
        loglik = np.log(pc / (pc + qc)).sum() + (w * qr) @ np.log(qr / (pr + qr))
        return a, b, w - 1 / qr, (y - mean) / pc, pc, loglik

    def evaluate_equations(parameters):
        a, b, rate_residuals, residuals, *_ = compute_terms(parameters)
        return np.r_[rate_residuals @ xr, a @ xc - b @ xr, residuals.sum()]

    def compute_jacobian(parameters):
        steps = parameters + 1e-30j * np.eye(2 * p + 1)
        return np.transpose([evaluate_equations(each).imag for each in steps]) / 1e-30

    def apply_newton_steps(block, count):
        for _ in range(count):
            jacobian = compute_jacobian(parameters)[block, block]
            step = np.linalg.solve(jacobian, evaluate_equations(parameters)[block])
            parameters[block] -= step / max(1, np.abs(step).max())

    def compute_loss(theta):
        parameters[p:-1] = theta
        return -compute_terms(parameters)[-1], -evaluate_equations(parameters)[p:-1]

    parameters = np.zeros(2 * p + 1)
    parameters[0] = np.log(w.mean() - 1)
    apply_newton_steps(slice(p), 10)
    parameters[p:-1] = minimize(compute_loss, -2 * np.eye(p)[0], jac=True).x
    apply_newton_steps(slice(p, None), 2)
    a, b, rate_residuals, residuals, pi, loglik = compute_terms(parameters)
    inverse = np.linalg.inv(compute_jacobian(parameters))
    volunteer_rows = np.c_[0 * xc, a[:, None] * xc, residuals] @ inverse.T
    reference_rows = np.c_[rate_residuals[:, None] * xr, -b[:, None] * xr, 0 * w]
    strata = pd.DataFrame(reference_rows @ inverse.T).groupby(jvs["size"])
    reference_variance = (strata.var() * strata.count()).sum().to_numpy()
    volunteer_variance = (1 - pi) @ volunteer_rows**2
    se = np.sqrt(volunteer_variance + reference_variance)
    return {
        "coef": parameters[p:-1],
        "coef_se": se[p:-1],
        "mean": parameters[-1],
        "se": se[-1],
        "se_nonprob_part": np.sqrt(volunteer_variance[-1]),
        "se_reference_part": np.sqrt(reference_variance[-1]),
        "sum_weights": (1 / pi).sum(),
        "max_pi": pi.max(),
        "loglik": loglik,
    }


FORMULAS = [
    "size",
    "size+private",
    "size+private+nace",
    "size+private+region",
    X.replace(" ", ""),
]
CASES = {
    "clw_logit": lambda c: c.estimate_weighted("pseudo"),
    "clw_probit": lambda c: c.estimate_weighted("pseudo", link="probit"),
    "clw_cloglog": lambda c: c.estimate_weighted("pseudo", link="cloglog"),
    "clw_logit_known_N": lambda c: split_variance(
        js.total(c.fit("pseudo").design, Y), 51870
    ),
    "gee_calibrated_logit": lambda c: c.estimate_weighted("calibrated"),
    "mass_imputation_binomial": lambda c: c.estimate_imputed(family="binomial"),
    "mass_imputation_gaussian": lambda c: c.estimate_imputed(),
    "doubly_robust_clw": lambda c: c.estimate_robust("pseudo"),
    "doubly_robust_gee": lambda c: c.estimate_robust("calibrated"),
    "totals_ipw": lambda c: c.estimate_weighted(None, reference=c.totals),
    "totals_mass_imputation_linear": lambda c: c.estimate_imputed(reference=c.totals),
    "totals_doubly_robust_linear": lambda c: split_variance(
        js.nonprob.doubly_robust(f"{Y} ~ {X}", c.fit(None, reference=c.totals))
    ),
    "wang_two_step": lambda c: c.estimate_weighted("stacked"),
    "wang_one_step": lambda c: c.estimate_weighted(None),
    "ilr_class_rates": lambda c: c.estimate_weighted(
        None, reference_probability="rate"
    ),
    "ilr_modelled_pi_r": lambda c: c.estimate_weighted("ilr"),
    "pseudo_aic": lambda c: {each: c.compute_aic(each) for each in FORMULAS},
    "empirical_likelihood": Cases.estimate_empirical,
}


@pytest.mark.parametrize("name", CASES)
def test_reference_case(name, reference):
    cases = json.loads((reference / "nonprob.json").read_text())
    assert [case["id"] for case in cases] == list(CASES)
    case = cases[list(CASES).index(name)]
    actual = CASES[name](Cases(reference / "data"))
    if name == "ilr_modelled_pi_r":  # the stored values ignore the reference's weights
        case["values"] = {
            "gamma": case["values"]["gamma"],
            **compute_weighted_ilr(reference / "data"),
        }
    for key, expected in case["values"].items():
        value = actual[key]
        if isinstance(expected, dict):
            value, expected = pd.Series(value)[list(expected)], list(expected.values())
        elif isinstance(value, dict):
            value = list(value.values())
        np.testing.assert_allclose(value, expected, rtol=case["rtol"], err_msg=key)
