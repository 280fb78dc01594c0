"""The study of one allocation for all outcomes and domains of a user's frame.

Each replicate draws a pilot, plans with the solver of `allocate`, draws the sample and
its respondents, and estimates every mean. It omits only `allocate`'s final branch and
bound, which saves at most a few units.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsurvey.allocation import encoding
from jaxsurvey.allocation.convex_program import (
    MAX_USAGE,
    Basis,
    Program,
    round_relaxation,
    solve_relaxation,
)
from jaxsurvey.allocation.domains import (
    Domains,
    Observations,
    compute_forecast,
    count_required_pilot_units,
)
from jaxsurvey.allocation.estimators import Strata
from jaxsurvey.allocation.inference import compute_domain_means
from jaxsurvey.allocation.limits import (
    check_total,
    encode_limits,
    encode_response_rates,
)
from jaxsurvey.allocation.methods import Limits
from jaxsurvey.allocation.planning import TARGET_OPTIONS, Goal, Problem, build_program
from jaxsurvey.allocation.priors import Prior
from jaxsurvey.allocation.rounding import apportion
from jaxsurvey.core.errors import SurveyError
from jaxsurvey.core.student import compute_t_quantile
from jaxsurvey.sampling import stratified
from jaxsurvey.simulation import BatchedStudy, Chunk, EachKey, Group
from jaxsurvey.studies.allocation.config import Config
from jaxsurvey.studies.allocation.populations import Populations, build_pilot_limits
from jaxsurvey.studies.allocation.report import sections

LEVEL = 0.95
METHODS = ("neyman", "cochran", "bayes")
STRATEGIES = {
    "neyman_ht": ("neyman", "horvitz_thompson"),
    "cochran_ratio": ("cochran", "ratio"),
    "bayes_prediction": ("bayes", "prediction"),
    "bayes_ratio": ("bayes", "ratio"),
}
MAX_CELLS = 200_000  # strata x outcomes x domains
_CAPACITY_FACTOR = 8  # a sample's most rows, over those planned from the whole frame


class Inputs(NamedTuple):
    """The frame, sorted by stratum, and what every replicate plans with."""

    units: Observations
    strata: Strata
    domains: Domains
    prior: Prior | None
    basis: Basis
    limits: Limits
    pilot_sizes: Array
    truth: Array


def _select_rows(units: Observations, rows: Any, stratum: Any) -> Observations:
    return Observations(units.x[rows], units.y[rows], stratum, units.domain[:, rows])


def _solve(program: Program) -> tuple[Array, Array]:
    relaxation = solve_relaxation(program)
    sizes = round_relaxation(program, relaxation)
    return sizes, relaxation.converged & (
        program.compute_usage(sizes) <= MAX_USAGE
    ).all()


def simulate_replicate(
    goal: Goal, pilot_size: int, capacity: int, key: PRNGKeyArray, inputs: Inputs
) -> Chunk:
    """A replicate fails where `allocate` would refuse its pilot."""
    units, strata, domains, prior, basis, limits = inputs[:6]
    pilot_key, sample_key, response_key = jax.random.split(key, 3)
    drawn = stratified(pilot_key, basis.count, inputs.pilot_sizes, rows=pilot_size)
    pilot = _select_rows(units, drawn.units, drawn.stratum)
    forecasts = [compute_forecast(m, strata, domains, pilot, prior) for m in METHODS]
    programs = [build_program(goal, f, domains, basis, limits) for f in forecasts]
    sizes, is_solved = jax.lax.map(
        _solve, jax.tree.map(lambda *fields: jnp.stack(fields), *programs)
    )
    if domains.is_split is not None:
        is_census = limits.lower * basis.response_rate == basis.count
        counts = jnp.zeros_like(domains.counts).at[pilot.domain, pilot.stratum].add(1)
        is_solved &= (counts >= count_required_pilot_units(domains, is_census)).all()

    drawn = jax.vmap(partial(stratified, sample_key, basis.count, rows=capacity))(sizes)
    uniforms = jax.random.uniform(response_key, (capacity,))
    responded = uniforms < basis.response_rate[drawn.stratum]
    stratum = jnp.where(responded, drawn.stratum, len(basis.count))
    results, details, samples = [], [], {}
    for method, estimator in STRATEGIES.values():
        k = METHODS.index(method)
        samples[method] = _select_rows(units, drawn.units[k], stratum[k])
        means = compute_domain_means(estimator, strata, domains, samples[method])
        ok = is_solved[k] & drawn.ok[k] & jnp.isfinite(means.se)
        results.append([jnp.where(ok, means.estimate, jnp.nan), *means[1:4]])
        planned_se = forecasts[k].compute_variances(basis.evaluate(sizes[k])) ** 0.5
        detail = planned_se / abs(forecasts[k].totals), sizes[k] @ limits.cost
        details.append(jnp.where(ok, jnp.stack(jnp.broadcast_arrays(*detail)), jnp.nan))

    def flatten_targets(values: Any) -> Array:
        """From (strategy, field, domain, outcome) to (field, scenario, strategy)."""
        values = jnp.array(values).transpose(1, 3, 2, 0)
        return values.reshape(len(values), -1, len(STRATEGIES))

    estimate, se, df, interval_factor = flatten_targets(results)
    margin = compute_t_quantile(LEVEL, jnp.maximum(df, 1)) * interval_factor * se
    planned_cv, cost = flatten_targets(details)[..., None]
    return Chunk(
        estimate,
        se,
        estimate - margin,
        estimate + margin,
        inputs.truth.T.reshape(-1, 1),
        {"planned_cv": planned_cv, "cost": cost},
        [samples["bayes"]._asdict()],
    )


def build_joint_study(
    config: Config, group: Populations, title: str, facts: dict[str, Any]
) -> BatchedStudy:
    """Check the plan once on the whole frame, and assemble the study."""
    source, frame = config.frame, group.frame
    assert source is not None
    outcomes = list(source.outcomes)
    index = encoding.DomainIndex.from_columns(frame, source.domains, len(outcomes))
    cell_count = len(frame.counts) * len(outcomes) * len(index.names)
    if cell_count > MAX_CELLS:
        raise SurveyError(
            f"The strata, outcomes and domains have a product of {cell_count:,}; a "
            f"study can have {MAX_CELLS:,}. Study part of the frame."
        )
    if config.extra_strategies:
        raise SurveyError(
            "extra_strategies plan for one outcome. Remove it, or the keys "
            f"{', '.join(source.list_joint_keys())} of [frame]."
        )
    rates = encode_response_rates(frame, source.response_rate)
    limits = encode_limits(
        frame,
        minimum=source.minimum,
        maximum=source.maximum,
        costs=source.costs or 1.0,
        take_all=source.take_all,
        response_rates=rates,
    )
    goals = {name: getattr(source, name) for name in ("budget", *TARGET_OPTIONS)}
    if all(value is None for value in goals.values()):
        if source.costs is not None:
            raise SurveyError("frame.costs needs frame.budget or frame.target_cv.")
        check_total("n", config.n, limits, frame)
        goals["budget"] = config.n
    goal = Goal.from_options(goals, source.loss_weights, index.names, outcomes)
    encoding.check_respondents("bayes", frame, limits, rates)
    is_census = limits.lower * rates == frame.counts
    domains, strata = index.encode(is_census), frame.describe(group.b)
    prior = (
        None
        if source.prior is None
        else encoding.encode_prior(frame, source.prior, outcomes)
    )
    basis = Basis(frame.counts.astype(float), rates, np.zeros(len(rates)))

    order = np.argsort(frame.stratum, kind="stable")
    units = Observations(frame.x, group.y, frame.stratum, index.frame_codes)
    units = _select_rows(units, order, frame.stratum[order])

    def build_census_problem(method: str) -> Problem:
        forecast = compute_forecast(method, strata, domains, units)
        return Problem(goal, forecast, domains, basis, limits)

    build_census_problem("cochran").check_goal(index.names, outcomes)
    if goal.option in TARGET_OPTIONS:
        program, capacity = build_census_problem("neyman").build_program(), np.inf
        if (program.compute_usage(limits.upper) < 1).all():
            capacity = _CAPACITY_FACTOR * solve_relaxation(program).sizes.sum()
    else:
        capacity = goal.limit / limits.cost.min() + 1
    capacity = int(min(capacity, limits.upper.sum()))

    pilot_limits = build_pilot_limits(frame, ~is_census)
    check_total("pilot", config.pilot, pilot_limits, frame)
    pilot_sizes = apportion(np.ones(len(rates)), config.pilot, *pilot_limits[:2])
    totals = [index.sum_cells(index.frame_codes, frame.stratum, y) for y in group.y.T]
    truth = np.stack(totals, -1).sum(1) / domains.counts.sum(1)[:, None]
    inputs = Inputs(units, strata, domains, prior, basis, limits, pilot_sizes, truth)

    scenarios = [{"outcome": y, "domain": d} for y in outcomes for d in index.names]
    replicate = partial(simulate_replicate, goal, config.pilot, capacity)
    targets = goal.values.T.ravel() if goal.option in TARGET_OPTIONS else ()
    facts = facts | {
        "goal": goal.option,
        "targets": [float(t) if np.isfinite(t) else None for t in targets],
    }
    return BatchedStudy(
        groups=[Group(scenarios, EachKey(replicate, costly=True), inputs)],
        estimators=list(STRATEGIES),
        baseline="bayes_ratio",
        level=LEVEL,
        title=title,
        cpu_chunk_size=50,
        kind="allocation",
        facts=facts,
        sections=sections,
    )
