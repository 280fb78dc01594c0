"""Weighting steps, each followed by a mean; and drawing samples."""

import time
from functools import partial

import numpy as np
import pandas as pd
from tasks import Side, Task, Timed, first_row, in_r, on_arrays

import jaxsurvey as js
from cases.surveys import (
    MILLIONS,
    R_DESIGN,
    SIZES,
    array_design,
    awkward,
    both_peers,
    codes,
    design,
    in_svy,
    plain,
    svy_first,
)

MARGINS = {"m1": 2, "m2": 5, "m3": 7, "m4": 10, "m5": 20}
JOBS = [f"job {i:06}" for i in range(30)]
R_MEAN = "; first_row(svymean(~y, design))"
R_RAKE = """
names <- paste0("m", 1:5)
totals <- lapply(names, function(name) {
  k <- max(d[[name]]) + 1
  shares <- seq(0.8, 1.2, length.out = k) / k
  setNames(data.frame(seq_len(k) - 1, 50 * nrow(d) * shares), c(name, "Freq"))
})
design <- rake(design, lapply(names, reformulate), totals)"""


def margins(rows):
    """Each margin's shares rise from its first level to its last."""
    return {
        name: dict(enumerate((50 * rows * np.linspace(0.8, 1.2, k) / k).tolist()))
        for name, k in MARGINS.items()
    }


def jobs(rows):
    return dict.fromkeys(JOBS, 38 * rows / 30)


def every_cluster_answers(rows):
    """Otherwise svy finds strata with one cluster left, and stops."""
    frame = awkward(rows)
    return frame.assign(answered=frame.answered.where(frame.psu.duplicated(), 1))


def after(weight):
    """`weight` takes the design and its number of rows."""
    return Side(lambda f: first_row(js.mean(weight(design(f), len(f)), "y")))


def peers_after(weight, code, figures=2):
    """With one figure, svy's error is left out: it holds those weights fixed."""

    def with_svy(sample):
        weighted = weight(sample.weighting, sample.n_records)
        return svy_first(weighted.estimation.mean("y"))[:figures]

    if code is None:
        return {"svy": in_svy(with_svy)}
    return both_peers(with_svy, code + R_MEAN + f"[1:{figures}]")


def greg_on_arrays(layout, x, y):
    totals = np.array([38.0, 155.0]) * len(y)
    weighted = js.designs.calibrated(array_design(*layout), x, totals)
    found = js.descriptive.arrays.mean(weighted, y)
    return found.estimate, found.se


def svy_bootstrap(sample):
    replicated = sample.weighting.create_bs_wgts(100, rstate=1)
    raked = replicated.weighting.rake(controls=margins(sample.n_records))
    return svy_first(raked.estimation.mean("y", method="replication"))[:1]


def hospitals(units):
    random = np.random.default_rng(1)
    x = random.gamma(2, 100, units)
    return pd.DataFrame({"x": x, "y": random.normal(3 * x, 5 * np.sqrt(x))})


def greg_replicate(frame):
    import jax.numpy as jnp

    x, y = frame.x.to_numpy(), frame.y.to_numpy()

    def greg(sample):
        columns = jnp.stack([jnp.ones(100), jnp.asarray(x)[sample.units]], 1)
        drawn = js.designs.single_stage(sample.weight, fraction=100 / len(x))
        drawn = js.designs.calibrated(drawn, columns, np.array([len(x), x.sum()]))
        return js.descriptive.arrays.total(drawn, jnp.asarray(y)[sample.units])

    study = js.simulation.Study(
        generate=lambda key, _: js.sampling.stratified(key, [len(x)], [100]),
        estimators={"greg": greg},
        truth=y.sum(),
    )

    def run(replicates):
        began = time.perf_counter()
        results = js.simulation.run(study, replicates=replicates, progress=False)
        return time.perf_counter() - began, results.summary().rmse

    _, (short, _), (long, rmse) = map(run, (10_000, 10_000, 210_000))
    return Timed((long - short) / 200_000, rmse)


def svy_greg_replicate(frame):
    import polars as pl
    import svy

    random, units = np.random.default_rng(3), len(frame)
    table = pl.from_pandas(frame).with_columns(one=1.0, w=units / 100, N=units)
    controls = {"one": units, "x": frame.x.sum()}

    def replicate():
        rows = table[random.choice(units, 100, replace=False)]
        sample = svy.Sample(rows, svy.Design(wgt="w", pop_size="N"))
        sample = sample.weighting.calibrate(controls=controls)
        return sample.estimation.total("y").estimates[0].est

    replicate()
    began, totals = time.perf_counter(), np.array([replicate() for _ in range(500)])
    rmse = np.sqrt(np.mean((totals - frame.y.sum()) ** 2))
    return Timed((time.perf_counter() - began) / 500, rmse)


def draw(kind, x):
    import jax

    key, n = jax.random.key(1), len(x) // 20
    if kind == "pps":
        return (js.sampling.pps(key, x, n).units < len(x)).sum()
    counts, sizes = [len(x) // 10] * 10, [n // 10] * 10
    return (js.sampling.stratified(key, counts, sizes).units < len(x)).sum()


def svy_draw(kind, frame):
    import svy

    if kind == "pps":
        sample = svy.Sample(frame, svy.Design(mos="x")).sampling
        return sample.pps_sys(len(frame) // 20, rstate=1).n_records
    sample = svy.Sample(frame, svy.Design(stratum="h")).sampling
    return sample.srs(len(frame) // 200, rstate=1).n_records


def drawing(name, kind):
    def in_strata(frame):
        import polars as pl

        return pl.from_pandas(frame.assign(h=frame.index * 10 // len(frame)))

    ours = on_arrays(partial(draw, kind), lambda frame: [frame.x.to_numpy()])
    peer = Side(partial(svy_draw, kind), in_strata, "svy", 2)
    return Task(name, hospitals, SIZES, {"arrays": ours}, {"svy": peer})


RAKED = partial(plain, **MARGINS)
TASKS = [
    Task(
        "Raking to 44 levels",
        RAKED,
        MILLIONS,
        {"pandas": after(lambda d, n: d.calibrate(margins(n), method="raking"))},
        # The peers stop raking early, and linearise it in other ways.
        peers_after(lambda w, n: w.rake(controls=margins(n)), R_RAKE, figures=1),
        tolerance=1e-3,
    ),
    Task(
        "Raking in 100 bootstrap replicates",
        RAKED,
        (1000, 20_000, 200_000),
        {
            "pandas": after(
                lambda d, n: d.with_replicates("bootstrap", replicates=100).calibrate(
                    margins(n), method="raking"
                )
            )
        },
        {"svy": in_svy(svy_bootstrap)},
        tolerance=1e-3,
    ),
    Task(
        "GREG†",
        lambda rows: awkward(rows).assign(one=1.0),
        SIZES,
        {
            "pandas": after(lambda d, n: d.calibrate({"x": 155 * n}, size=38 * n)),
            "arrays": on_arrays(
                greg_on_arrays,
                lambda f: (codes(f), f[["one", "x"]].to_numpy(), f.y.to_numpy()),
            ),
        },
        peers_after(
            lambda w, n: w.calibrate(controls={"one": 38 * n, "x": 155 * n}),
            "design <- calibrate(design, ~x, c(38, 155) * nrow(d))",
            figures=1,
        ),
    ),
    Task(
        "Bounded logit calibration†",
        awkward,
        (1000, 20_000, 200_000),
        {
            "pandas": after(
                lambda d, n: d.calibrate(
                    {"job": jobs(n), "x": 155 * n}, method="logit", bounds=(0.2, 5)
                )
            )
        },
        {
            "survey": in_r(
                R_DESIGN
                + """totals <- c(38, rep(38 / 30, 29), 155) * nrow(d)
                design <- calibrate(design, ~job + x, totals, calfun = "logit",
                                    bounds = c(0.2, 5))"""
                + R_MEAN
                + "[1]"
            )
        },
    ),
    Task(
        "Post-stratification, 30 cells†",
        awkward,
        SIZES,
        {"pandas": after(lambda d, n: d.poststratify("job", jobs(n)))},
        peers_after(
            lambda w, n: w.poststratify(jobs(n), cells="job"),
            """totals <- data.frame(job = unique(d$job), Freq = 38 * nrow(d) / 30)
            design <- postStratify(design, ~job, totals)""",
            figures=1,
        ),
    ),
    Task(
        "Trimming†",
        awkward,
        SIZES,
        {"pandas": after(lambda d, _: d.trim(80))},
        peers_after(
            lambda w, _: w.trim(upper=80.0),
            "design <- trimWeights(design, upper = 80, strict = TRUE)",
            figures=1,
        ),
        tolerance=1e-3,  # svy shares what it cuts off in proportion to the weights
    ),
    Task(
        "Nonresponse by cells†",
        every_cluster_answers,
        SIZES,
        {"pandas": after(lambda d, _: d.adjust_nonresponse("answered", cells="job"))},
        peers_after(
            lambda w, _: w.adjust("answered", "job", resp_mapping={"rr": 1, "nr": 0}),
            None,
            figures=1,
        ),
    ),
    Task(
        "Response propensity, then raking†",
        awkward,
        (1000, 20_000, 200_000),
        {
            "pandas": after(
                lambda d, n: d.adjust_nonresponse(
                    "answered", formula="x + age"
                ).calibrate({"job": jobs(n)}, method="raking")
            )
        },
    ),
    Task(
        "Single-stage weighting†",
        awkward,
        SIZES,
        {
            "pandas": after(
                lambda d, n: d.single_stage_weighting(
                    "answered", {"job": jobs(n)}, soft={"age": None}, bounds=(0.8, 2.5)
                )
            )
        },
    ),
    Task(
        "Comparing nonresponse cells†",
        awkward,
        (1000, 10_000),
        {
            "pandas": Side(
                lambda f: first_row(
                    js.nonresponse_cells(
                        design(f), "y", responded="answered", formula="x"
                    )
                )
            )
        },
    ),
    drawing("A stratified sample of 5%", "stratified"),
    drawing("A PPS sample of 5%", "pps"),
    Task(
        "A GREG replicate in a study",
        hospitals,
        (400,),
        {"arrays": Side(greg_replicate)},
        {"svy": Side(svy_greg_replicate, package="svy")},
        tolerance=0.15,  # of two simulated RMSEs
        target=50,
    ),
]
