"""Every case of the reference files for designs and calibration."""

import json

import numpy as np
import pytest

import jaxsurvey as js

DESIGNS = {
    "apistrat": {"weights": "pw", "strata": "stype", "population": "fpc"},
    "apiclus1": {"weights": "pw", "clusters": "dnum", "population": "fpc"},
    "apiclus2": {
        "weights": "pw",
        "clusters": ["dnum", "snum"],
        "population": ["fpc1", "fpc2"],
    },
    "apisrs": {"weights": "pw", "population": "fpc"},
    "nhanes": {"weights": "WTMEC2YR", "strata": "SDMVSTRA", "clusters": "SDMVPSU"},
    "mu284": {"clusters": ["id1", "id2"], "population": ["n1", "n2"]},
    "scd": {"strata": "ESA", "clusters": "ambulance"},
    "hospital": {},
}
TYPES = {"stype": {"E": 4421, "H": 755, "M": 1018}}
SCORES = TYPES | {"api99": 3914069}
API99 = {"api99": 3914069 / 6194}


def facts(result, **more):
    limits = result.confint()
    found = {
        "estimate": result.estimate,
        "se": result.se,
        "df": result.df,
        "ci95": limits,
    }
    found |= {"lower": limits.lower, "upper": limits.upper, "cov": result.cov}
    found |= {"df_resid": result.df.iloc[0], "p": result.estimate.index}
    return found | {"levels": result.estimate.index.map(str)} | more


def pair(design, mean="api00", total="enroll"):
    m = js.mean(design, mean, missing="drop")
    t = js.total(design, total, missing="drop")
    return {"mean": m.estimate, "mean_se": m.se, "total": t.estimate, "total_se": t.se}


def calibration(controls, **options):
    def compute(d, df):
        r = d.calibrate(controls, errors="r_survey", **options)
        exact, factors = pair(d.calibrate(controls, **options)), r.weights / d.weights
        weights = {
            "g_range": [factors.min(), factors.max()],
            "first_weights": r.weights[:3],
        }
        return (
            pair(r)
            | weights
            | {f"{name}_exact": value for name, value in exact.items()}
        )

    return compute


def replicated(estimator, method="jackknife", **options):
    def compute(d, df):
        mse = estimator(d.with_replicates(method, centre="estimate", **options))
        return facts(estimator(d.with_replicates(method, **options)), se_mse=mse.se)

    return compute


def half_samples(rho):
    def compute(d, df):
        patterns = ["101010", "100101", "011001", "010110"]
        columns = {p: [2 - rho if bit == "1" else rho for bit in p] for p in patterns}
        given = replicated(
            lambda d: js.ratio(d, "alive", "arrests"), "fay", rho=rho, columns=patterns
        )
        return given(js.Design(df.assign(**columns), df="design"), df)

    return compute


def lonely(rule):
    def compute(d, df):
        kept = df[~(df.SDMVSTRA.isin([75, 89]) & (df.SDMVPSU == 2))]
        return pair(
            js.Design(kept, **DESIGNS["nhanes"], lonely=rule), "HI_CHOL", "HI_CHOL"
        )

    return compute


def rao_scott(*columns):
    def compute(d, df):
        second = js.chisq_test(d, *columns)
        first = js.chisq_test(d, *columns, method="first_order")
        return {
            "X2": second.pearson,
            "F": second.statistic,
            "ndf": second.df[0],
            "ddf": second.df[1],
            "second_order_p": second.pvalue,
            "first_order_statistic": first.statistic,
            "first_order_p": first.pvalue,
        }

    return compute


def rao_scott_gof(d, df):
    shares = {"E": 0.7, "H": 0.12, "M": 0.18}
    first, second = (
        js.chisq_test(d, "stype", expected=shares, method=m)
        for m in ("first_order", "second_order")
    )
    total = 2 * first.pearson / first.statistic
    gap = np.sqrt(2 * total**2 / second.df[0] - total**2)
    return {
        "X2": first.pearson,
        "lambda": [(total + gap) / 2, (total - gap) / 2],
        "df2": second.df[0],
        "first_order_p": first.pvalue,
        "second_order_p": second.pvalue,
    }


def strat_ratio(d, df):
    ratio = js.ratio(d, "api.stu", "enroll")
    total = ratio.contrast({"api.stu": 3811472})
    return facts(ratio, total=total.estimate, total_se=total.se)


def clus1_mean_cov(d, df):
    means = js.mean(d, ["api00", "api99"])
    change = means.contrast({"api00": 1, "api99": -1})
    return facts(means, diff=change.estimate, diff_se=change.se, df=change.df)


def clus1_deff(d, df):
    mean = js.mean(d, "api00")
    return {"deff_wr": mean.deff(), "deff_wor": mean.deff(replace=False)}


def greg_total_stratified(d, df):
    line = js.glm(d, "api00 ~ api99")
    residuals = js.total(d, df.api00 - line.predict(df).estimate)
    total = js.total(d.calibrate({"api99": 3914069}, size=6194), "api00")
    return facts(total, se_no_g=residuals.se, beta=line.estimate)


def greg_ratio_model(d, df):
    sample = js.Design(df[2::10], population=393, df="design")
    return facts(js.total(sample.calibrate({"x": 107956}, model_variance="x"), "y"))


def logit_glm_after_raking(d, df):
    r, exact = (
        js.glm(
            d.calibrate(SCORES, method="raking", errors=errors),
            "`sch.wide` ~ ell + meals",
            family="binomial",
        )
        for errors in ("r_survey", "exact")
    )
    return facts(r, se_exact=exact.se)


def calibrated_variable_has_zero_se(d, df):
    total = js.total(d.calibrate(SCORES), "api99")
    assert total.se.item() < 1e-9 * 3914069
    return facts(total)


def pel(*variables, design=None, **options):
    def compute(d, df):
        fit = js.empirical_likelihood(
            js.Design(df, **design, df="design") if design else d,
            *variables,
            df=np.inf,
            **options,
        )
        statistic = 3.841458820694124 * fit.deff
        return facts(
            fit, deff=fit.deff, first_p=fit.p[:3], ratio_statistic_at_limits=statistic
        )

    return compute


def single_stage_weighting(d, df):
    df = df.assign(r=df.snum % 4 != 0, award=df.awards == "Yes", poor=df.meals > 50)
    weighted = js.Design(df, **DESIGNS["apistrat"]).single_stage_weighting(
        "r",
        {"api99": 3914069},
        size=6194,
        soft={"award": None, "poor": None},
        strength=0.01,
        bounds=(1.15, 1.5),
        stiffness=50,
    )
    g, gap = (weighted.weights / df.pw)[df.r], weighted.diagnose().gaps.gap.iloc[-2:]
    distance = (g - 1) ** 2 + 50 * (g - g.clip(1.15, 1.5)) ** 2
    return {
        "respondents": len(g),
        "objective": (df.pw[df.r] @ distance + 0.01 * gap @ gap) / 2,
        "mean": js.mean(weighted, "api00").estimate,
        "g_range": [g.min(), g.max()],
        "soft_gap": gap,
        "first_weights": weighted.weights[df.r][:3],
    }


def of(estimator, *args, design=None, **options):
    return lambda d, df: facts(
        estimator(
            js.Design(df, **design, df="design") if design else d, *args, **options
        )
    )


KNOWN_ENROLMENT = {"E": 1877350, "H": 1013824, "M": 920298}
CASES = {
    "strat_mean": of(js.mean, "api00"),
    "strat_total": of(js.total, "enroll"),
    "strat_mean_no_fpc": of(
        js.mean, "api00", design={"weights": "pw", "strata": "stype"}
    ),
    "strat_separate_ratio": lambda d, df: facts(
        js.ratio(d, "api.stu", "enroll", by="stype").contrast(KNOWN_ENROLMENT)
    ),
    "strat_quantile": of(js.quantile, "api00", [0.1, 0.25, 0.5, 0.75, 0.9]),
    "clus1_quantile": of(js.quantile, "api00", [0.25, 0.5, 0.75]),
    "clus1_domain_means": of(js.mean, "api00", by="stype"),
    "strat_domain_totals": of(js.total, "enroll", by="awards"),
    "clus1_proportion_logit_ci": lambda d, df: facts(
        js.proportion(d, df["sch.wide"] == "Yes")
    ),
    "clus2_mean": of(js.mean, "api00"),
    "clus2_mean_first_stage_only": of(
        js.mean,
        "api00",
        design={"weights": "pw", "clusters": "dnum", "population": "fpc1"},
    ),
    "clus2_total_missing": of(js.total, "enroll", missing="drop"),
    "mu284_two_stage_total": of(js.total, "y1"),
    "nhanes_mean_nested_missing": of(js.mean, "HI_CHOL", missing="drop"),
    "nhanes_domain_means": of(js.mean, "HI_CHOL", by="race", missing="drop"),
    "clus1_mean_missing": of(js.mean, "avg.ed", missing="drop"),
    "glm_gaussian": of(js.glm, "api00 ~ ell + meals + mobility"),
    "glm_gaussian_two_stage": of(js.glm, "api00 ~ ell + meals + stype"),
    "glm_binomial": of(
        js.glm,
        "HI_CHOL ~ C(race) + agecat + RIAGENDR",
        family="binomial",
        missing="drop",
    ),
    "glm_poisson_offset": of(
        js.glm, "`api.stu` ~ meals + stype", family="poisson", offset="log(enroll)"
    ),
    **{
        f"lonely_{rule}": lonely(rule)
        for rule in ("remove", "certainty", "adjust", "average")
    },
    "jk1_mean": replicated(lambda d: js.mean(d, "api00")),
    "jk1_glm": replicated(lambda d: js.glm(d, "api00 ~ ell + meals")),
    "jkn_ratio": replicated(lambda d: js.ratio(d, "api.stu", "enroll")),
    "jkn_nhanes_mean": replicated(lambda d: js.mean(d, "HI_CHOL", missing="drop")),
    "brr_ratio": half_samples(0.0),
    "fay_ratio": half_samples(0.3),
    "rao_scott_clus1": rao_scott("sch.wide", "stype"),
    "rao_scott_nhanes": rao_scott("race", "agecat"),
    "poststratify": calibration(TYPES),
    "linear": calibration(SCORES),
    "raking_margins": calibration(
        TYPES | {"sch.wide": {"No": 1072, "Yes": 5122}}, method="raking"
    ),
    "raking_continuous": calibration(SCORES, method="raking"),
    "logit_bounded": calibration(SCORES, method="logit", bounds=(0.6, 1.7)),
    "linear_truncated": calibration(SCORES, method="truncated", bounds=(0.6, 1.7)),
    "domain_after_calibration": lambda d, df: facts(
        js.mean(d.calibrate(SCORES), "api00", by="awards")
    ),
    "glm_after_calibration": lambda d, df: facts(
        js.glm(d.calibrate(SCORES), "api00 ~ ell + meals")
    ),
    "two_stage_calibration_missing": calibration(SCORES),
    "jk1_recalibrated": replicated(lambda d: js.mean(d.calibrate(SCORES), "api00")),
    "pel_srs_mean": pel("enroll"),
    "pel_srs_auxiliary": pel("api00", means=API99),
    "pel_ratio_parameter": pel("api.stu", "enroll"),
    "pel_stratified_auxiliary": pel(
        "api00", means=API99, design={"strata": "stype", "population": "fpc"}
    ),
} | {
    case.__name__: case
    for case in (
        strat_ratio,
        clus1_mean_cov,
        clus1_deff,
        rao_scott_gof,
        greg_total_stratified,
        greg_ratio_model,
        logit_glm_after_raking,
        calibrated_variable_has_zero_se,
        single_stage_weighting,
    )
}


@pytest.fixture(scope="module")
def cases(reference):
    files = (reference / "design.json", reference / "calibration.json")
    found = {
        case["id"]: case for file in files for case in json.loads(file.read_text())
    }
    assert found.keys() == CASES.keys()
    return found


@pytest.mark.parametrize("name", CASES)
def test_reference_case(name, cases, reference):
    case = cases[name]
    path = reference / case["data"]
    df = js.read(path)
    found = CASES[name](js.Design(df, **DESIGNS[path.stem], df="design"), df)
    for key, expected in case["values"].items():
        if key == "levels":
            assert list(found[key]) == expected
        elif key != "terms":  # R spells them differently
            np.testing.assert_allclose(
                np.ravel(found[key]), np.ravel(expected), rtol=case["rtol"], err_msg=key
            )
