"""Plan and analyse a stratified survey from data frames."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxsurvey.allocation import encoding
from jaxsurvey.allocation.bayes import sample_exponent
from jaxsurvey.allocation.convex_program import Basis
from jaxsurvey.allocation.domains import (
    FORMULAS,
    Domains,
    Forecast,
    Observations,
    compute_forecast,
)
from jaxsurvey.allocation.encoding import DomainIndex, check_exponent, pad_observations
from jaxsurvey.allocation.inference import compute_domain_means
from jaxsurvey.allocation.limits import (
    check_total,
    encode_limits,
    encode_response_rates,
)
from jaxsurvey.allocation.methods import METHODS, RULES, compute_rule_weight
from jaxsurvey.allocation.planning import TARGET_OPTIONS, Goal, Problem
from jaxsurvey.allocation.priors import Prior
from jaxsurvey.allocation.results import Allocation, StratifiedMean, tabulate_targets
from jaxsurvey.allocation.stratification import StrataSpec, Stratified
from jaxsurvey.core.errors import (
    DataError,
    SurveyError,
    check_choice,
    check_count,
    check_seed,
)
from jaxsurvey.core.mcmc import check_draws
from jaxsurvey.core.precision import float64
from jaxsurvey.tables.estimate import Estimate, LazyCovariance, Posterior
from jaxsurvey.tables.frames import Frame, Table

type PerStratumOption = float | str | Mapping[Any, float] | None
type PerTargetOption = float | Mapping[Any, float] | None
_POSTERIOR_NODES = 32
_MAX_RELATIVE_BIAS = 0.6


@float64
def allocate(
    frame: Frame,
    pilot: Frame | None = None,
    *,
    size: str | None = None,
    outcome: str | Sequence[str] | None = None,
    strata: StrataSpec = None,
    domains: str | Sequence[str] | None = None,
    n: int | None = None,
    budget: float | None = None,
    target_cv: PerTargetOption = None,
    target_se: PerTargetOption = None,
    loss_weights: PerTargetOption = None,
    prior: Mapping[str, Any] | None = None,
    method: str = "bayes",
    b: float | str = 1.0,
    costs: PerStratumOption = 1.0,
    minimum: PerStratumOption = 4,
    maximum: PerStratumOption = None,
    response_rate: PerStratumOption = 1.0,
    cuts: Sequence[float] | None = None,
    take_all: Sequence[object] = (),
    take_all_above: float | None = None,
    seed: int = 1,
) -> Allocation:
    """Decide how many units to sample in each stratum, to estimate means.

    Parameters
    ----------
    frame
        Every unit, with its `size`, `strata` and `domains`.
    pilot
        Some units, with their outcomes too. A `prior` or a rule of thumb needs none.
    size
        A positive column that predicts the outcomes. Without it, all sizes are 1.
    outcome
        One column of the pilot, or several.
    strata, cuts
        Columns to cross, and a number of size classes or the sizes to cut at.
    domains
        Columns whose levels each get estimates, beside the population, "all".
    n, budget
        The total sample size, or the most that it may cost. The plan minimises the
        weighted sum of squared coefficients of variation.
    target_cv, target_se
        Or the coefficient of variation or standard error to reach at the least cost.
        A number applies to every outcome and domain. A mapping has outcomes, domains
        or (outcome, domain) pairs as keys, and sets no target on the rest.
    loss_weights
        With `n` or `budget`, a mapping of the same form. Other weights are 1.
    prior
        A mapping with the "slope" of the outcome on the size, their "correlation"
        within a stratum, and the "sample_size" that these are worth in each stratum.
        Each is given like `costs`. Or a mapping from outcomes to such priors.
    method
        "bayes", "neyman", "cochran", "draper_guttman", "rao_ghangurde", "rule_size",
        "rule_root" or "rule_total".
    b
        The exponent in Var(y | x) = v x^b, for "bayes". With "estimate", the loss is
        averaged over its posterior, which is sampled with `seed`.
    costs, minimum, maximum, response_rate
        A number, a mapping from strata to numbers, or a column of the frame to
        average. Costs and maxima count selected units, and minima respondents.
    take_all, take_all_above
        Strata to take whole, and a size from which units form one more.
    seed
        The seed for the posterior of b.

    Returns
    -------
    Allocation
        The sizes, their cost, and the precision to expect.

    Raises
    ------
    SurveyError
        If no allocation meets the goal, or the pilot and the prior leave the variance
        of a stratum or of a domain unknown. The message names it.

    References
    ----------
    Bethel (1989), Survey Methodology 15, 47-57. Mendelson and Elliott (2022), Bayesian
    stratified sampling for establishment surveys with uncertain design parameters.

    Examples
    --------
    >>> frame = {"region": ["a", "b"] * 500, "x": np.arange(1.0, 1001) ** 0.5}
    >>> prior = {"slope": 3, "correlation": {"a": 0.9, "b": 0.6}, "sample_size": 10}
    >>> plan = allocate(frame, size="x", strata="region", prior=prior, n=100)
    >>> plan.sizes.to_dict()
    {'a': 28, 'b': 72}
    """
    check_choice("method", method, METHODS)
    b = b if b == "estimate" else check_exponent(b)
    n = None if n is None else check_count("n", n)
    outcomes = encoding.check_column_names("outcome", outcome)
    has_pilot = pilot is not None and bool(outcomes)
    if not outcomes and pilot is None and isinstance(prior, Mapping):
        is_by_outcome = not any(key in encoding.PRIOR_KEYS for key in prior)
        outcomes = list(prior) if is_by_outcome else []
    has_outcome_list = len(outcomes) > 1 or pd.api.types.is_list_like(outcome)
    outcomes = outcomes or ["outcome"]

    units = Stratified.from_table(
        Table(frame, "the frame"), size, strata, cuts, take_all_above
    )
    index = DomainIndex.from_columns(units, domains, len(outcomes))
    goals = {"n": n, "budget": budget, "target_cv": target_cv, "target_se": target_se}
    goal = Goal.from_options(goals, loss_weights, index.names, outcomes)
    rates = encode_response_rates(units, response_rate)
    limits = encode_limits(
        units,
        minimum=minimum,
        maximum=maximum,
        costs=costs,
        take_all=take_all,
        response_rates=rates,
    )
    if n is not None:
        check_total("n", n, limits, units)
    is_census = limits.lower * rates == units.counts
    domain_arrays = index.encode(is_census)

    forecast, exponents, prior_counts = None, {}, np.zeros(len(rates))
    if has_pilot or (prior is not None and pilot is None):
        if prior is not None and method == "rao_ghangurde":
            raise SurveyError("Method 'rao_ghangurde' takes no `prior`. Use 'bayes'.")
        prior_arrays = (
            None if prior is None else encoding.encode_prior(units, prior, outcomes)
        )
        observations = (
            index.observe(Table(pilot, "the pilot"), outcomes, domain_arrays)
            if has_pilot
            else index.build_empty_observations(len(outcomes))
        )
        encoding.check_pilot(
            method, index, domain_arrays, observations, prior_arrays, is_census
        )
        encoding.check_respondents(method, units, limits, rates)
        b_values = np.array([[1.0 if isinstance(b, str) else b]])
        if b == "estimate" and method == "bayes" and size is not None:
            if not has_pilot:
                raise SurveyError('b = "estimate" needs a pilot. Give b as a number.')
            x, y, stratum, _ = observations
            exponents = {
                name: sample_exponent(x, column, stratum, len(rates), check_seed(seed))
                for name, column in zip(outcomes, y.T, strict=True)
            }
            draws = np.column_stack([each.draws for each in exponents.values()])
            nodes = (np.arange(_POSTERIOR_NODES) + 0.5) / _POSTERIOR_NODES
            b_values = np.quantile(draws, nodes, axis=0)
        forecast = _average_forecasts(
            method, units, domain_arrays, observations, prior_arrays, b_values
        )
        if method == "rao_ghangurde":
            prior_counts = np.bincount(observations.stratum, minlength=len(rates))
    elif method not in RULES or goal.option in TARGET_OPTIONS or prior is not None:
        subject = goal.option if method in RULES else f"Method {method!r}"
        raise SurveyError(
            f"{subject} needs a pilot and the name of its `outcome`, or a `prior` "
            "alone."
        )
    if size is None and RULES.get(method):
        raise SurveyError(f"Method {method!r} needs the column `size`.")

    basis = Basis(units.counts.astype(float), rates, prior_counts.astype(float))
    problem = Problem(goal, forecast, domain_arrays, basis, limits)
    problem.check_goal(index.names, outcomes)
    solution = targets = None
    if method in RULES:
        sizes = problem.apply_rule(compute_rule_weight(method, units.describe())[:, 0])
    elif n is not None:
        sizes = problem.allocate_total()
    else:
        solution = problem.solve()
        sizes = solution.sizes
    if forecast is not None:
        targets = tabulate_targets(problem, sizes, solution, index.names, outcomes)
    return Allocation(
        units, method, problem, sizes, solution, targets, exponents, has_outcome_list
    )


def _average_forecasts(
    method: str,
    frame: Stratified,
    domains: Domains,
    pilot: Observations,
    prior: Prior | None,
    b_values: np.ndarray,
) -> Forecast:
    """Average over the rows of `b_values`. Variances are linear in the coefficients."""
    pilot, total = pad_observations(pilot, len(frame.counts)), None
    for exponents in b_values:
        forecast = compute_forecast(
            method, frame.describe(exponents), domains, pilot, prior
        )
        forecast = jax.tree.map(np.asarray, forecast)
        total = forecast if total is None else jax.tree.map(np.add, total, forecast)
    return jax.tree.map(lambda field: field / len(b_values), total)


def _check_strata_match_draw(
    sample: Table, stratum: np.ndarray, frame: Stratified
) -> None:
    """Refuse strata that pool units which `draw` gave different weights."""
    candidates = [
        [name for name in sample.columns if re.fullmatch(f"(sample_)*{end}", str(name))]
        for end in ("stratum", "weight")
    ]
    if not all(candidates):
        return
    names = [max(names, key=len) for names in candidates]
    drawn_stratum, weight = (
        sample.get_labels(name, allow_missing=True).codes + 1 for name in names
    )

    def find_mixed_groups(group: np.ndarray) -> np.ndarray:
        last_weight = np.zeros(group.max() + 1, weight.dtype)
        last_weight[group] = weight
        return np.bincount(group, weight != last_weight[group]) > 0

    if not find_mixed_groups(drawn_stratum).any():
        frame.raise_if_invalid(
            find_mixed_groups(stratum),
            f"holds units with different values of {names[1]!r}. Give the `strata`, "
            "`cuts` and `take_all_above` that the sample was drawn with.",
        )


@float64
def estimate(
    frame: Frame,
    sample: Frame,
    *,
    size: str | None = None,
    outcome: str,
    strata: StrataSpec = None,
    domains: str | None = None,
    method: str = "ratio",
    b: float = 1.0,
    cuts: Sequence[float] | None = None,
    take_all_above: float | None = None,
) -> Estimate:
    """Estimate a mean from a stratified simple random sample.

    Parameters
    ----------
    frame, sample
        Every unit, and the respondents with their `outcome`. Respondents count as a
        random sample of their stratum.
    size, strata, cuts, take_all_above
        As given to `allocate`.
    outcome
        The column to average.
    domains
        A column of both tables. The result then has the mean of each of its levels.
    method
        "ratio", "horvitz_thompson" or "prediction". Prediction is biased where its
        model, a line through the origin with variance v x^b, does not hold.
    b
        The exponent of that model.

    Returns
    -------
    Estimate
        The mean, with a t interval that allows for skewness and leverage.

    Raises
    ------
    DataError
        If a stratum or a domain has too few units, or the ratio estimator's bias is
        too large for an interval.

    Examples
    --------
    >>> frame = {"x": [1.0, 2, 3, 4, 5, 6]}
    >>> sample = {"x": [1.0, 3, 6], "y": [2.0, 7, 11]}
    >>> estimate(frame, sample, size="x", outcome="y").estimate.round(6).item()
    7.0
    """
    check_choice("method", method, FORMULAS)
    if b == "estimate":
        raise SurveyError("Give b as a number, such as that from `fit_exponent`.")
    for option, value in (("outcome", outcome), ("domains", domains)):
        if pd.api.types.is_list_like(value):
            raise SurveyError(
                f"`estimate` takes one column as `{option}`. Call it for each."
            )
    b = check_exponent(b)
    units = Stratified.from_table(
        Table(frame, "the frame"), size, strata, cuts, take_all_above
    )
    table, index = Table(sample, "the sample"), DomainIndex.from_columns(units, domains)
    observations = index.observe(table, [outcome], None)
    _check_strata_match_draw(table, observations.stratum, units)
    cell_counts = index.sum_cells(observations.domain, observations.stratum)
    domain_arrays = index.encode(cell_counts[0] == units.counts)
    _check_sample_counts(method, index, domain_arrays, cell_counts)

    means = compute_domain_means(
        method,
        units.describe([b if method == "prediction" else 1.0]),
        domain_arrays,
        pad_observations(observations, len(units.counts)),
    )
    rows = slice(0 if domains is None else 1, None)
    means = jax.tree.map(lambda field: np.asarray(field)[rows, ..., 0], means)
    if (is_biased := np.abs(means.relative_bias) > _MAX_RELATIVE_BIAS).any():
        raise DataError(
            f"The ratio estimate of {outcome!r} in domain "
            f"{index.names[rows][is_biased.argmax()]!r} has a bias of about "
            f"{means.relative_bias[is_biased][0]:.1f} standard errors: its strata have "
            "few units, and the outcome is not proportional to the size. Use "
            'method="horvitz_thompson", which is unbiased.'
        )
    shared = np.zeros((len(means.se), 0)) if means.shared is None else means.shared
    covariance = -shared @ shared.T
    np.fill_diagonal(covariance, means.se**2)
    labels = pd.Index([outcome]) if domains is None else index.labels[domains].levels
    result = StratifiedMean(
        pd.Series(means.estimate, labels),
        LazyCovariance.from_covariance(covariance),
        df=means.df,
        title=f"Mean ({method})",
    )
    result.interval_factor = means.interval_factor
    return result


def _check_sample_counts(
    method: str, index: DomainIndex, domains: Domains, cell_counts: np.ndarray
) -> None:
    frame, counts = index.frame, cell_counts[0]
    minimum = np.minimum(4 if method == "prediction" else 2, frame.counts)
    frame.raise_if_invalid(
        counts > frame.counts,
        "has {} sampled units but only {} in the frame.",
        counts,
        frame.counts,
    )
    frame.raise_if_invalid(
        counts < minimum, "has {} sampled units, and needs {}.", counts, minimum
    )
    frame.raise_if_invalid(
        ((cell_counts > 0) & (domains.counts == 0)).any(0),
        "has a sampled unit in a domain that the frame lacks in that stratum.",
    )
    if domains.is_split is not None:
        is_sparse = domains.is_split & (cell_counts.sum(1) < 2)
        if is_sparse.any():
            raise DataError(
                f"Domain {index.names[is_sparse.argmax()]!r} has fewer than 2 sampled "
                "units. Merge it with another."
            )


@float64
def fit_exponent(
    pilot: Frame,
    *,
    size: str,
    outcome: str,
    strata: StrataSpec = None,
    cuts: Sequence[float] | None = None,
    draws: int = 1000,
    seed: int = 1,
) -> Posterior:
    """Sample the posterior of b in Var(y | x) = v x^b, with a slope and v a stratum.

    Parameters
    ----------
    pilot
        Units with their `size` and `outcome`.
    size, outcome, strata, cuts
        As in `allocate`.
    draws, seed
        The draws in each of four chains of NUTS, and their seed.

    Returns
    -------
    Posterior
        The posterior of b, under a uniform prior on (-1, 3).

    Raises
    ------
    ConvergenceError
        If the chains fail their diagnostics.
    """
    table = Table(pilot, "the pilot")
    units = Stratified.from_table(table, size, strata, cuts)
    return sample_exponent(
        units.x,
        table.get_numbers(outcome),
        units.stratum,
        len(units.counts),
        check_seed(seed),
        check_draws(draws),
    )
