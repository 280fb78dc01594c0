"""Allocating a sample, predicting from a PPS sample, and the allocation study."""

import json
import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from tasks import Side, Task, Timed, first_row, in_r, on_arrays

import jaxsurvey as js
from cases.process import as_csv, new_folder, python
from cases.surveys import SIZES, spread, text

NUMBA = Path(__file__).parents[1] / "numba_study.py"
COLUMNS = {"size": "x", "outcome": "y", "strata": "sector"}
OUTCOMES, TARGET_CV = [f"y{k}" for k in range(20)], 0.025
LARGE = """study = "allocation"
pilot = 360
n = 1800
[frame]
path = "frame.csv"
size = "x"
outcomes = ["y"]
strata = ["sector", 3]
b = 0.5
"""


def firms(units):
    """A sector to 500 units, of which 10 are in the `sample`."""
    random = np.random.default_rng(1)
    sectors = units // 500
    sector = np.r_[
        np.arange(sectors).repeat(30), spread(random, units - 30 * sectors, sectors, 1)
    ]
    x = random.lognormal(2.5, 0.7, units)
    y = 2 * x + (1 + sector % 3) * np.sqrt(x) * random.normal(size=units)
    frame = pd.DataFrame({"sector": text("sector", sector), "x": x, "y": y})
    return frame.assign(sample=1 * (frame.groupby("sector").cumcount() < 10))


def with_sample(frame):
    return frame, frame[frame["sample"] == 1]


def allocate(tables):
    plan = js.allocation.allocate(*tables, **COLUMNS, n=len(tables[0]) // 20)
    return plan.sizes.to_numpy()


def as_arrays(frame):
    sector, names = pd.factorize(frame.sector, sort=True)
    x, y, seen = frame.x.to_numpy(), frame.y.to_numpy(), frame["sample"].to_numpy() == 1
    return x, sector, np.zeros(len(names)), (x[seen], y[seen], sector[seen])


def allocate_on_arrays(x, sector, sectors, seen):
    strata = js.allocation.describe_strata(x, sector, len(sectors))
    return js.allocation.sample_sizes(strata, *seen, len(x) // 20).sizes


def estimate_on_arrays(x, sector, sectors, seen):
    strata = js.allocation.describe_strata(x, sector, len(sectors))
    found = js.allocation.horvitz_thompson(strata, *seen)
    return found.estimate, found.se


def generate_multipurpose_frame(stratum_count):
    """200 units a stratum and 20 strata a domain; a pilot of 10 with 20 outcomes."""
    rng, stratum = (
        np.random.default_rng(1),
        np.arange(200 * stratum_count) % stratum_count,
    )
    x = rng.lognormal(2, 0.5, len(stratum))
    frame = pd.DataFrame({"stratum": stratum, "domain": stratum // 20, "x": x})
    pilot = frame.head(10 * stratum_count)
    deviations = rng.lognormal(1, 0.5, (len(OUTCOMES), stratum_count))[:, pilot.stratum]
    x = pilot.x.to_numpy()
    y = rng.normal(3 * x, deviations * np.sqrt(x))
    return frame, pilot.assign(**dict(zip(OUTCOMES, y, strict=True)))


def allocate_for_targets(tables):
    options = {"strata": "stratum", "domains": "domain", "method": "neyman"}
    return js.allocation.allocate(
        *tables, outcome=OUTCOMES, target_cv=TARGET_CV, **options
    ).cost


def allocate_by_slsqp(tables):
    """Bethel's form, in which the constraints are linear in 1 / n; then rounded up."""
    from scipy.optimize import Bounds, minimize

    frame, pilot = tables
    counts = frame.groupby("stratum").size().to_numpy()
    groups = pilot.groupby("stratum")[OUTCOMES]
    membership = np.eye(len(counts) // 20).repeat(20, 1)
    totals = membership @ (counts[:, None] * groups.mean().to_numpy())
    terms = membership[:, None] * counts**2 * groups.var().to_numpy().T
    terms = (terms / (TARGET_CV * totals[..., None]) ** 2).reshape(-1, len(counts))
    slopes, limits = terms / counts, 1 + terms @ (1 / counts)
    result = minimize(  # in N / n
        lambda weights: ((counts / weights).sum() / 100, -counts / weights**2 / 100),
        np.full(len(counts), 2.0),
        jac=True,
        method="SLSQP",
        bounds=Bounds(1, counts / 4),
        constraints={
            "type": "ineq",
            "fun": lambda w: limits - slopes @ w,
            "jac": lambda _: -slopes,
        },
        options={"maxiter": 2000, "ftol": 1e-3},
    )
    return np.ceil(counts / result.x - 1e-9).sum()


def generate_pps_sample(row_count):
    rng, cluster = np.random.default_rng(1), np.arange(row_count) // 25
    effects, sizes = (
        rng.normal(size=(2, row_count // 25)),
        rng.integers(2000, 6000, row_count // 25),
    )
    x = rng.normal(size=row_count)
    y = rng.normal(effects[0, cluster] + (1 + 0.4 * effects[1, cluster]) * x)
    return pd.DataFrame({"cluster": cluster, "size": sizes[cluster], "x": x, "y": y})


def predict_pps_mean(frame, **options):
    count = 10 * len(frame) // 25
    options |= {"size": "size", "population": count, "total_size": 3700 * count}
    return first_row(
        js.multilevel.population_mean("y", frame, cluster="cluster", **options)
    )


def empty_caches():
    folder = str(new_folder())
    return os.environ | {"XDG_CACHE_HOME": folder, "NUMBA_CACHE_DIR": folder}


def command(env, *arguments):
    python("-m", "jaxsurvey", *arguments, env=env)


def as_files(frame):
    return empty_caches(), list(map(as_csv, with_sample(frame))), len(frame) // 20


def allocate_by_command(given):
    (env, files, n), out = given, new_folder() / "sizes.csv"
    options = [word for key, name in COLUMNS.items() for word in (f"--{key}", name)]
    command(env, "allocate", *files, *options, "--n", n, "--out", out)
    return pd.read_csv(out)["n"]


def large_frame():
    """140,000 units in 8 unequal sectors."""
    random, units = np.random.default_rng(0), 140_000
    sector = random.choice(8, units, p=np.arange(2, 10) / 44)
    x = random.lognormal(2.5, 0.5, units)
    y = x + (0.5 + sector / 8) * x**0.25 * random.standard_t(5, units)
    return pd.DataFrame({"sector": text("sector", sector), "x": x, "y": y})


def our_study(replicates):
    return empty_caches(), "bayesian_allocation", replicates


def our_large_study(replicates):
    config = as_csv(large_frame()).with_name("large.toml")
    config.write_text(LARGE)
    return empty_caches(), config, replicates


def run_ours(given):
    """The mean RMSE of the strategies that Numba runs too."""
    (env, config, replicates), out = given, new_folder() / "results"
    command(env, "run", config, "--replicates", replicates, "--out", out)
    summary = pd.read_csv(out / "summary.csv")
    return summary.rmse[summary.estimator != "bayes_ratio"].mean()


def added_by_ours(given):
    def run(multiple):
        began, rmse = time.perf_counter(), run_ours((*given[:2], multiple * given[2]))
        return time.perf_counter() - began, rmse

    _, (short, _), (long, rmse) = map(run, (1, 1, 11))
    return Timed((long - short) / 10, rmse)


def numba_study(large, replicates):
    from jaxsurvey.studies.allocation import config, populations
    from jaxsurvey.tables.frames import Table

    if large:
        source = config.FrameConfig(
            path="", size="x", outcomes=["y"], strata=["sector", 3], b=0.5
        )
        groups = [populations.read_populations(Table(large_frame()), source, seed=1)]
    else:
        groups = populations.generate_populations(seed=1)
    pairs = [(each, np.argsort(each.frame.stratum, kind="stable")) for each in groups]
    np.savez(
        path := new_folder() / "populations.npz",
        x=[group.frame.x[order] for group, order in pairs],
        y=[group.y[order] for group, order in pairs],
        b=[group.b for group in groups],
        counts=[group.frame.counts for group in groups],
        pilot=360 if large else 75,
        n=1800 if large else 500,
    )
    return empty_caches(), path, replicates


def run_numba(flag, given):
    found = json.loads(python(NUMBA, *given[1:], flag, env=given[0]))
    rmse = np.mean(found["rmse"])
    return rmse if flag == "--cache" else Timed(found["warm"], rmse)


def study(name, large, sizes, run, flags, target=2):
    ours = {"command": Side(run, our_large_study if large else our_study)}
    peers = {
        peer: Side(partial(run_numba, flag), partial(numba_study, large), "numba", 2)
        for peer, flag in flags.items()
    }
    return Task(name, int, sizes, ours, peers, tolerance=0.03, target=target)


OWN_GENERATOR = {"Numba, generator inlined": "--inline-rng"}
TASKS = [
    Task(
        "Allocate, a stratum to 500 units†",
        firms,
        (2000, 50_000, 500_000),
        {
            "pandas": Side(allocate, with_sample),
            "arrays": on_arrays(allocate_on_arrays, as_arrays),
            "command": Side(allocate_by_command, as_files),
        },
    ),
    Task(
        "Estimate from that sample†",
        firms,
        SIZES,
        {
            "pandas": Side(
                lambda tables: first_row(
                    js.allocation.estimate(
                        *tables, **COLUMNS, method="horvitz_thompson"
                    )
                ),
                with_sample,
            ),
            "arrays": on_arrays(estimate_on_arrays, as_arrays),
        },
        {
            "survey": in_r("""
                s <- d[d$sample == 1, ]
                s$N <- as.vector(table(d$sector)[s$sector])
                design <- svydesign(~1, strata = ~sector, fpc = ~N, data = s)
                first_row(svymean(~y, design))
            """)
        },
    ),
    Task(
        "Posterior of the exponent†",
        firms,
        (5000, 50_000),
        {
            "pandas": Side(
                lambda tables: first_row(
                    js.allocation.fit_exponent(tables[1], **COLUMNS)
                ),
                with_sample,
            )
        },
        is_sampler=True,
    ),
    Task(
        "Allocate for 20 outcomes, a domain to 20 strata",
        generate_multipurpose_frame,
        (400, 1000),
        {"pandas": Side(allocate_for_targets)},
        {
            "SLSQP": Side(
                allocate_by_slsqp, package="scipy.optimize", sizes=1, compiles=False
            )
        },
        tolerance=0.02,
        target=5,
    ),
    Task(
        "Mean from PPS clusters†",
        generate_pps_sample,
        (1000,),
        {"pandas": Side(predict_pps_mean)},
        is_sampler=True,
    ),
    Task(
        "PPS mean with a random slope and a Dirichlet process†",
        generate_pps_sample,
        (1000,),
        {
            "pandas": Side(
                partial(
                    predict_pps_mean,
                    covariate_means={"x": 0},
                    size_model="dirichlet_process",
                )
            )
        },
        is_sampler=True,
    ),
    study("Allocation study", False, (1000,), run_ours, {"Numba": "--cache"}),
    study("Its added replicates", False, (1000,), added_by_ours, {"Numba": ""}, 3),
    study(
        "The same, against a tuned loop", False, (1000,), added_by_ours, OWN_GENERATOR
    ),
    study("Study of 140,000 units", True, (10_000,), run_ours, {"Numba": "--cache"}),
    study("That one's added replicates", True, (10_000,), added_by_ours, {"Numba": ""}),
]
