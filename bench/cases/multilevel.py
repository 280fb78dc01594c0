"""Two-level models, with clusters of 30 rows on average and of very unequal size."""

import numpy as np
import pandas as pd
from tasks import Side, Task, in_r, on_arrays

import jaxsurvey as js
from cases.surveys import SIZES, spread, text

SMALLER = 1000, 10_000, 100_000
WEIGHTS = {"cluster_weights": "w2", "unit_weights": "w1"}
# WeMix can overflow on large weights; scaling these changes no estimate of ours.
WEMIX = """d$w1 <- d$w1 / ave(d$w1, d$cluster); d$w2 <- d$w2 / min(d$w2)
mix({} ~ x + u + (1 | cluster), d, c("w1", "w2"), cWeights = TRUE, {})$coef[2]"""
LME4 = "fit <- {}; vcov(fit); fixef(fit)[2]"


def pupils(rows):
    random, count = np.random.default_rng(1), rows // 30
    cluster = np.r_[
        np.arange(count).repeat(2), spread(random, rows - 3 * count, count, 1)
    ]
    cluster = np.sort(np.r_[cluster, np.arange(count)])
    x, u = random.normal(size=rows), random.normal(size=count)[cluster]
    level, slope = random.normal(0, [[0.8], [0.4]], (2, count))[:, cluster]
    eta = 0.5 * x + 0.3 * u + level + slope * x
    return pd.DataFrame(
        {
            "cluster": text("school", cluster),
            "x": x,
            "u": u,
            "y": eta + random.normal(size=rows),
            "event": 1 * (random.logistic(size=rows) < eta),
            "w1": random.uniform(1, 3, rows),
            "w2": random.uniform(1, 5, count)[cluster],
            "district": cluster // 5,
        }
    )


def fit(outcome="y", **options):
    def run(frame):
        model = js.multilevel.fit(
            f"{outcome} ~ x + u", frame, cluster="cluster", **options
        )
        return model.to_frame().estimate["x"]

    return {"pandas": Side(run)}


def as_arrays(frame):
    cluster, names = pd.factorize(frame.cluster)
    x = np.stack([np.ones(len(frame)), frame.x, frame.u])
    y, ones = frame.y.to_numpy(), np.ones(len(names))
    return [js.multilevel.Clustered(x.T, y, x[:1].T, cluster, x[0], ones)]


def beside_lme4(name, sizes, ours, code):
    peer = {"lme4": in_r(LME4.format(code), "lme4")}
    return Task(name, pupils, sizes, ours, peer, tolerance=2e-3)


def beside_wemix(name, ours, *code):
    peer = {"WeMix": in_r(WEMIX.format(*code), "WeMix")}
    return Task(name, pupils, SMALLER, ours, peer, tolerance=2e-3, target=20)


TASKS = [
    beside_lme4(
        "Random intercept†",
        SIZES,
        fit()
        | {
            "arrays": on_arrays(
                lambda data: js.multilevel.arrays.pseudo(data).estimate[1], as_arrays
            )
        },
        "lmer(y ~ x + u + (1 | cluster), d, REML = FALSE)",
    ),
    beside_lme4(
        "Random slope†",
        SIZES,
        fit(random="1 + x"),
        "lmer(y ~ x + u + (1 + x | cluster), d, REML = FALSE)",
    ),
    beside_lme4(
        "Logistic, Laplace†",
        SMALLER,
        fit("event", family="binomial", nodes=1),
        "glmer(event ~ x + u + (1 | cluster), d, binomial)",
    ),
    beside_wemix(
        "Weighted random intercept†", fit(**WEIGHTS, scaling="size"), "y", "nQuad = 13"
    ),
    beside_wemix(
        "Weighted logistic, 13 nodes†",
        fit("event", family="binomial", **WEIGHTS, scaling="size"),
        "event",
        "nQuad = 13, family = binomial()",
    ),
    Task("Pairwise random intercept†", pupils, SIZES, fit(**WEIGHTS)),
    Task(
        "Pairwise logistic†",
        pupils,
        SMALLER[:2],
        fit("event", family="binomial", **WEIGHTS),
    ),
    Task("EM†", pupils, SIZES, fit(method="em", **WEIGHTS)),
    Task(
        "H-likelihood, correlated clusters†",
        pupils,
        SMALLER[:2],
        fit(
            method="h_likelihood",
            correlation="exchangeable",
            position="district",
            **WEIGHTS,
        ),
    ),
    Task(
        "Pseudo-posterior†",
        pupils,
        SMALLER[:2],
        fit(method="bayes", **WEIGHTS),
        is_sampler=True,
    ),
]
