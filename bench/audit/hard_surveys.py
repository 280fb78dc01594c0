"""Hard settings for design-based estimates: few clusters, skewness, weights."""

from functools import cache, partial

import numpy as np
import pandas as pd
from harness import Intervals, Looped, Random
from scipy import linalg, special

import jaxsurvey as js


def _draw_errors(random: Random, cluster: np.ndarray, correlation: float) -> np.ndarray:
    """Draw standard normal errors with this intraclass correlation."""
    shared = random.normal(0, correlation**0.5, cluster.max() + 1)[cluster]
    return shared + random.normal(0, (1 - correlation) ** 0.5, len(cluster))


def _compute_normal_loglik(parameters, y, x):
    return -((y - parameters[0] - parameters[1] * x) ** 2)


def few_clusters(strata: int) -> Looped:
    def draw(random: Random) -> Intervals:
        """60 clusters of 10 rows, with an intraclass correlation of 0.1. A domain is 4
        whole clusters, and a minority is 80% of those and 2% of the others."""
        cluster = np.arange(600) // 10
        is_four = (random.permutation(60) < 4)[cluster]
        columns = {
            "y": _draw_errors(random, cluster, 0.1),
            "w": random.uniform(50, 150, 600),
            "cluster": cluster,
            "stratum": cluster * strata // 60,
            "four": 1 * is_four,
            "minority": 1 * (random.random(600) < np.where(is_four, 0.8, 0.02)),
        }
        design = js.Design(columns, weights="w", strata="stratum", clusters="cluster")
        by_four = cache(lambda: js.mean(design, "y", by="four"))
        yield "`mean` in 4 clusters", by_four, {1: 0.0}
        yield (
            "`mean` of a minority",
            partial(js.mean, design, "y", by="minority"),
            {1: 0},
        )
        yield "`contrast`", lambda: by_four().contrast({1: 1, 0: -1}), 0.0
        yield "`glm`", partial(js.glm, design, "y ~ four"), {"four": 0.0}
        if strata == 4:
            return
        yield (
            "`maximize`",
            lambda: js.maximize(
                _compute_normal_loglik, [0, 0], design, columns=["y", "four"]
            ),
            {"theta[1]": 0.0},
        )
        signs = linalg.hadamard(32)[:, columns["stratum"] + 1] * (cluster % 2 - 0.5)
        replicates = {f"r{r}": columns["w"] * (1 + row) for r, row in enumerate(signs)}
        yield (
            "`mean` in 4 clusters, by a producer's Fay columns",
            lambda: js.mean(
                js.Design(columns | replicates, weights="w").with_replicates(
                    "fay", columns=r"r\d+"
                ),
                "y",
                by="four",
            ),
            {1: 0.0},
        )

    return Looped("few_clusters", f"{strata} strata", draw)


def unequal_clusters(random: Random) -> Intervals:
    """40 clusters whose sizes and weights are lognormal, with a standard deviation of 1
    and 0.7 on the log scale. The intraclass correlation is 0.2, and a share is 0.1."""
    sizes = np.ceil(np.exp(2 + special.ndtri((np.arange(40) + 0.5) / 40))).astype(int)
    cluster = np.arange(40).repeat(sizes)
    error, x = _draw_errors(random, cluster, 0.2), _draw_errors(random, cluster, 0.5)
    columns = {"y": error, "x": x, "cluster": cluster}
    columns["w"] = random.lognormal(0, 0.7, 40)[cluster]
    design = js.Design(columns, weights="w", clusters="cluster")
    yield "`mean`", partial(js.mean, design, "y"), 0.0
    yield "`proportion`", partial(js.proportion, design, "y > 1.2815516"), 0.1
    yield "`quantile`", partial(js.quantile, design, "y"), 0.0
    yield "`glm`", partial(js.glm, design, "y ~ x"), {"x": 0.0}
    yield (
        "`mean`, jackknife",
        lambda: js.mean(design.with_replicates("jackknife"), "y"),
        0,
    )


def unequal_weights(random: Random) -> Intervals:
    """Single rows with lognormal weights, whose standard deviation is 1.25 on the log
    scale. The predictor is lognormal, and a share is 0.1."""
    y, x, log_weight = random.normal(size=(3, 200))
    columns = {"y": y, "x": np.exp(x), "w": np.exp(1.25 * log_weight)}
    design = js.Design(columns, weights="w")
    yield "`mean`", partial(js.mean, design, "y"), 0.0
    yield "`proportion`", partial(js.proportion, design, "y > 1.2815516"), 0.1
    yield "`glm`", partial(js.glm, design, "y ~ x"), {"x": 0.0}


def skewed_outcomes(random: Random) -> Intervals:
    """Rows in 4 strata, with weights from 1 to 4. An outcome is lognormal, with a
    standard deviation of 1 on the log scale, and an event has a probability of 0.03."""
    stratum, (error, x) = np.arange(200) % 4, random.normal(size=(2, 200))
    columns = {"y": np.exp(error), "x": np.exp(x / 2), "stratum": stratum}
    columns |= {"w": 1.0 + stratum, "event": error > special.ndtri(0.97)}
    design = js.Design(columns, weights="w", strata="stratum")
    yield "`mean`", partial(js.mean, design, "y"), np.exp(0.5)
    yield "`total`", partial(js.total, design, "y"), 500 * np.exp(0.5)
    yield "`ratio`", partial(js.ratio, design, "y", "x"), np.exp(0.375)
    yield "`proportion` of the event", partial(js.proportion, design, "event"), 0.03
    yield "`total` of the event", partial(js.total, design, "event"), 15.0


def many_controls(random: Random) -> Intervals:
    """A simple random sample that is calibrated to the totals of 30 binary columns."""
    x = 1.0 * (random.random((30, 200)) < 0.3)
    columns = {f"x{index}": row for index, row in enumerate(x)}
    y = 0.2 * (x - 0.3).sum(0) + random.normal(size=200)
    design = js.Design(columns | {"y": y})
    controls = dict.fromkeys(columns, 60.0)
    yield "`mean`", lambda: js.mean(design.calibrate(controls, size=200), "y"), 0.0


def calibrated_quantiles(random: Random) -> Intervals:
    """A simple random sample that is calibrated to the total of a lognormal column. The
    outcome is lognormal too, and their logarithms have a correlation of 0.8."""
    x, error = random.normal(size=(2, 60))
    design = js.Design({"x": np.exp(x), "y": np.exp(0.8 * x + 0.6 * error)})
    controls = {"x": 60 * np.exp(0.5)}
    yield (
        "`quantile`",
        lambda: js.quantile(
            design.calibrate(controls, size=60), "y", [0.25, 0.5, 0.75]
        ),
        {p: np.exp(special.ndtri(p)) for p in (0.25, 0.5, 0.75)},
    )


def many_coefficients(random: Random) -> Intervals:
    """2 clusters of 20 rows in each of 8 strata, so 8 design degrees of freedom. The
    model has 12 predictors, of which 2 are constant within clusters."""
    cluster = np.arange(320) // 20
    x = np.r_[random.normal(size=(2, 16))[:, cluster], random.normal(size=(10, 320))]
    frame = pd.DataFrame(x.T).add_prefix("x")
    formula = f"y ~ {' + '.join(frame)}"
    frame = frame.assign(y=_draw_errors(random, cluster, 0.1), cluster=cluster)
    design = js.Design(frame.assign(h=cluster // 2), strata="h", clusters="cluster")
    yield "`glm`", partial(js.glm, design, formula), {"x0": 0.0, "x2": 0.0}


SETTINGS = [
    few_clusters(4),
    few_clusters(30),
    Looped("unequal_clusters", "40 clusters", unequal_clusters),
    Looped("unequal_weights", "200 rows", unequal_weights),
    Looped("skewed_outcomes", "200 rows", skewed_outcomes),
    Looped("many_controls", "200 rows", many_controls),
    Looped("calibrated_quantiles", "60 rows", calibrated_quantiles),
    Looped("many_coefficients", "16 × 20", many_coefficients),
]
