"""Invented surveys, and each tool's design for them."""

import numpy as np
import pandas as pd
from tasks import Side, in_r, to_polars

import jaxsurvey as js

SIZES = 1000, 10**5, 10**6
MILLIONS = 1000, 10**6, 10**7
R_DESIGN = "design <- svydesign(~psu, strata = ~h, weights = ~w, data = d);"


def text(prefix, codes):
    return pd.Index([f"{prefix} {i:06}" for i in range(codes.max() + 1)]).take(codes)


def spread(random, rows, groups, skew):
    """Each row's group, in random order. No group is empty."""
    size = random.lognormal(0, skew, groups)
    counts = 1 + random.multinomial(rows - groups, size / size.sum())
    return random.permutation(np.repeat(np.arange(groups, dtype=np.int32), counts))


def plain(rows, clusters=2000, **levels):
    """Integer codes, 20 clusters to a stratum, and a column for each of `levels`."""
    random, clusters = np.random.default_rng(1), min(clusters, rows // 10)
    psu = spread(random, rows, clusters, 0.5)
    columns = {"h": psu // 20, "psu": psu, "w": random.uniform(20, 80, rows)}
    columns["y"] = random.normal(10, 1, clusters)[psu] + random.normal(0, 3, rows)
    for name, count in levels.items():
        columns[name] = random.integers(count, size=rows, dtype=np.int32)
    return pd.DataFrame(columns, copy=False)


def awkward(rows):
    """Text labels, a stratum to 100 rows, and 4 very unequal clusters in each."""
    random = np.random.default_rng(2)
    psu, x = spread(random, rows, rows // 25, 1.5), random.gamma(4, 1, rows)
    y = 2 * x + random.normal(size=rows // 25)[psu] + random.normal(0, 3, rows)
    return pd.DataFrame(
        {
            "h": text("stratum", psu // 4),
            "psu": text("cluster", psu),
            "w": random.lognormal(3.5, 0.5, rows),
            "x": x,
            "y": y,
            "area": text("area", random.integers(rows // 200, size=rows)),
            "job": text("job", spread(random, rows, 30, 0.3)),
            "age": text("age", random.integers(6, size=rows)),
            "grade": np.digitize(y, [4, 7, 11]),
            "answered": 1 * (random.logistic(size=rows) < x / 3),
        },
        copy=False,
    )


def design(frame):
    return js.Design(frame, weights="w", strata="h", clusters="psu")


def codes(frame):
    """Weights, clusters and strata; then arrays whose lengths count the last two."""
    psu, h = (pd.factorize(frame[name])[0] for name in ("psu", "h"))
    return frame.w.to_numpy(), psu, h, np.zeros(psu.max() + 1), np.zeros(h.max() + 1)


def array_design(w, psu, h, clusters, strata):
    return js.designs.single_stage(
        w, stratum=h, strata=len(strata), cluster=psu, clusters=len(clusters)
    )


def in_svy(function, sizes=2):
    """`function` takes svy's sample, which each call builds anew."""

    def run(frame):
        import svy

        return function(svy.Sample(frame, svy.Design(wgt="w", stratum="h", psu="psu")))

    return Side(run, to_polars, "svy", sizes)


def svy_first(found):
    first = min(found.estimates, key=lambda e: (str(e.by_level), str(e.y_level)))
    return first.est, first.se


def both_peers(with_svy, with_r, sizes=2):
    """R can be the faster on small inputs, and is far behind on large ones."""
    return {"svy": in_svy(with_svy, sizes), "survey": in_r(R_DESIGN + with_r, sizes=1)}
