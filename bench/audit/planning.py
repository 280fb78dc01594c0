"""Settings for estimates from an allocation's sample, and from PPS samples."""

from functools import cache, partial

import numpy as np
import pandas as pd
from harness import Intervals, Looped, Random

import jaxsurvey as js

COLUMNS = {"size": "size", "outcome": "y"}
DESIGN_BASED = ("ratio", "horvitz_thompson")


@cache
def generate_firms() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "size": rng.lognormal(3, 0.8, 2000),
            "region": np.arange(2000) % 3,
            "district": np.arange(2000) % 40,
            "sector": rng.choice(2, 2000, p=[0.8, 0.2]),
        }
    )


def generate_model_outcomes(rng: Random) -> pd.DataFrame:
    size = generate_firms()["size"]
    return generate_firms().assign(y=rng.normal(3 * size, 4 * np.sqrt(size)))


def yield_estimates(
    label: str, frame: pd.DataFrame, sample, methods, **options
) -> Intervals:
    domains = options.get("domains")
    truth = frame.groupby(domains).y.mean().to_dict() if domains else frame.y.mean()
    for method in methods:
        call = partial(
            js.allocation.estimate, frame, sample, **COLUMNS, **options, method=method
        )
        yield f"`allocation.estimate`, {method}{label}", call, truth


def build_allocation_setting(n: int) -> Looped:
    def draw_sample(rng: Random) -> Intervals:
        """2,000 firms in 3 size classes, whose outcome is drawn anew about a line
        through the origin with b = 1. A pilot of 90 gives the Bayesian allocation."""
        frame = generate_model_outcomes(rng)
        pilot = frame.sample(90, random_state=rng)
        plan = js.allocation.allocate(frame, pilot, **COLUMNS, strata=3, n=n)
        sample = plan.draw(int(rng.integers(2**31)))
        yield from yield_estimates(
            "", frame, sample, [*DESIGN_BASED, "prediction"], strata=3
        )

    return Looped("allocation", f"{n} firms", draw_sample)


def draw_hard_samples(rng: Random) -> Intervals:
    """The firms of `allocation`, with equal samples from 3 strata that ignore size. The
    outcome is skewed (lognormal errors of log deviation 0.8; 50 firms a stratum), rare
    (5%; 150), or has a large intercept (20). The model's outcome is also estimated from
    4 firms in each of 40 strata, and in domains of 80% and 20% that cut across (50)."""
    frame = generate_model_outcomes(rng).sample(frac=1, random_state=rng)
    size, errors = frame["size"], rng.normal(size=len(frame))
    for label, y, strata, n, domains in (
        ("skewed", size * np.exp(0.8 * errors), "region", 50, None),
        ("rare", 1.0 * (errors > 1.645), "region", 150, None),
        ("intercept", 40 + size + 10 * errors, "region", 20, None),
        ("small strata", frame.y, "district", 4, None),
        ("split domain", frame.y, "region", 50, "sector"),
    ):
        population = frame.assign(y=y)
        sample = population.groupby(strata).head(n)
        yield from yield_estimates(
            f", {label}",
            population,
            sample,
            DESIGN_BASED,
            strata=strata,
            domains=domains,
        )


def draw_exponent_pilot(rng: Random) -> Intervals:
    """A pilot from the firms of `allocation`."""
    pilot = generate_model_outcomes(rng).sample(60, random_state=rng)
    options = {"seed": int(rng.integers(2**31)), "draws": 250}
    call = partial(js.allocation.fit_exponent, pilot, **COLUMNS, **options)
    yield "`allocation.fit_exponent`", call, 1.0


def select_by_size(rng: Random, sizes: np.ndarray, count: int) -> np.ndarray:
    order = rng.permutation(len(sizes))
    points = (rng.random() + np.arange(count)) * sizes.sum() / count
    return order[np.searchsorted(sizes[order].cumsum(), points)]


def generate_sizes(rng: Random, size_model: str = "lognormal") -> np.ndarray:
    if size_model == "negative_binomial":
        return np.maximum(rng.negative_binomial(8, 0.12, 150), 10)
    return np.clip(rng.lognormal(4, 0.4, 150).round(), 10, 200).astype(int)


def build_pps_call(rng: Random, sizes: np.ndarray, columns: dict, **options):
    """Sample 10 units from each of 30 clusters. `columns` are sorted by cluster."""
    chosen = select_by_size(rng, sizes, 30).repeat(10)
    rows = (sizes.cumsum() - sizes)[chosen] + np.arange(300) % 10
    data = {name: values[rows] for name, values in columns.items()}
    return partial(
        js.multilevel.population_mean,
        "y",
        data | {"cluster": chosen, "size": sizes[chosen]},
        cluster="cluster",
        size="size",
        population=len(sizes),
        total_size=sizes.sum(),
        draws=250,
        seed=int(rng.integers(2**31)),
        **options,
    )


def generate_effects(rng: Random, sizes: np.ndarray) -> np.ndarray:
    return rng.normal(0.6 * np.log(sizes / sizes.mean()), 0.3).repeat(sizes)


def draw_pps_clusters(rng: Random) -> Intervals:
    """30 of 150 clusters, drawn in proportion to lognormal sizes of about 60. The
    normal outcome rises with the log size. The covariate has a random slope. The spline
    has one row for each of the 30."""
    sizes = generate_sizes(rng)
    y = rng.normal(generate_effects(rng, sizes), 0.7)
    for model in ("bootstrap", "lognormal", "dirichlet_process"):
        call = build_pps_call(rng, sizes, {"y": y}, size_model=model)
        yield f"`population_mean`, gaussian, {model}", call, y.mean()
    x = rng.normal(generate_effects(rng, sizes))
    y = y + (1 + generate_effects(rng, sizes)) * x
    call = build_pps_call(
        rng,
        sizes,
        {"y": y, "x": x},
        covariate_means={"x": x.mean()},
        size_model="bootstrap",
    )
    yield "`population_mean`, covariate, bootstrap", call, y.mean()
    y, rows = rng.normal(np.sqrt(sizes), 1), select_by_size(rng, sizes, 30)
    options = {
        "size": "size",
        "population": 150,
        "total_size": sizes.sum(),
        "draws": 250,
        "size_model": "bootstrap",
    }
    data = {"y": y[rows], "size": sizes[rows]}
    call = partial(
        js.multilevel.population_mean,
        "y",
        data,
        **options,
        seed=int(rng.integers(2**31)),
    )
    yield "`population_mean`, spline, bootstrap", call, y.mean()


def draw_hard_pps_clusters(rng: Random) -> Intervals:
    """As `pps`, with the Gaussian model. The outcome is a gamma of shape 2 with a
    log link, or the sizes are very unequal: from 10 up, with a log deviation of 1."""
    sizes = generate_sizes(rng)
    y = rng.gamma(2, np.exp(generate_effects(rng, sizes)) / 2)
    yield (
        "`population_mean`, skewed outcome, bootstrap",
        build_pps_call(rng, sizes, {"y": y}, size_model="bootstrap"),
        y.mean(),
    )
    sizes = np.clip(rng.lognormal(4, 1, 150).round(), 10, 500).astype(int)
    sizes = np.minimum(sizes, sizes.sum() // 36)  # so that no cluster is drawn twice
    y = rng.normal(generate_effects(rng, sizes), 0.7)
    yield (
        "`population_mean`, unequal sizes, bootstrap",
        build_pps_call(rng, sizes, {"y": y}, size_model="bootstrap"),
        y.mean(),
    )
    call = build_pps_call(rng, sizes, {"y": y}, size_model="dirichlet_process")
    yield "`population_mean`, unequal sizes, dirichlet_process", call, y.mean()


def draw_pps_families(rng: Random) -> Intervals:
    """As `pps`, with a logit or a log link. Sizes follow the size model."""
    sizes = generate_sizes(rng, "negative_binomial")
    y = 1.0 * (rng.logistic(size=sizes.sum()) < generate_effects(rng, sizes))
    call = build_pps_call(
        rng, sizes, {"y": y}, family="binomial", size_model="negative_binomial"
    )
    yield "`population_mean`, binomial, negative_binomial", call, y.mean()
    sizes = generate_sizes(rng)
    y = rng.gamma(2, np.exp(generate_effects(rng, sizes)) / 2)
    call = build_pps_call(rng, sizes, {"y": y}, family="gamma", size_model="bootstrap")
    yield "`population_mean`, gamma, bootstrap", call, y.mean()


SETTINGS = [
    build_allocation_setting(15),
    build_allocation_setting(30),
    Looped("hard_strata", "60 to 450 firms", draw_hard_samples),
    Looped("exponent", "60 firms", draw_exponent_pilot, 400),
    Looped("pps", "30 × 10", draw_pps_clusters),
    Looped("hard_pps", "30 × 10", draw_hard_pps_clusters),
    Looped("pps_families", "30 × 10", draw_pps_families, 150),
]
