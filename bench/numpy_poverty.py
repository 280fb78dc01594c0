"""Molina and Rao's Monte Carlo predictor of poverty rates, in vectorised NumPy."""

import time

import numpy as np
from scipy.optimize import minimize_scalar

DRAW_COUNT = 50


def fit_nested_error(x, y, area, area_count):
    """Return REML's coefficients, area variance and residual variance."""
    data = np.c_[x, y]
    counts = np.bincount(area, minlength=area_count)
    sums = np.array([np.bincount(area, column, area_count) for column in data.T])
    products, df = data.T @ data, len(y) - x.shape[1]

    def solve(ratio):
        matrix = products - sums * ratio / (1 + ratio * counts) @ sums.T
        beta = np.linalg.solve(matrix[:-1, :-1], matrix[:-1, -1])
        residual = (matrix[-1, -1] - beta @ matrix[:-1, -1]) / df
        deviance = df * np.log(residual) + np.log1p(ratio * counts).sum()
        return deviance + np.linalg.slogdet(matrix[:-1, :-1])[1], beta, residual

    ratio = minimize_scalar(lambda r: solve(r)[0], bounds=(0, 10)).x
    _, beta, residual = solve(ratio)
    return beta, ratio * residual, residual


def predict_rates(rng, x, area, sample_rows, y, log_threshold):
    """Average the rates of `DRAW_COUNT` simulated censuses. Also return the fit."""
    sizes, sample_area = np.bincount(area), area[sample_rows]
    fit = beta, area_variance, residual = fit_nested_error(
        x[sample_rows], y, sample_area, len(sizes)
    )
    synthetic = x @ beta
    counts = np.bincount(sample_area, minlength=len(sizes))
    variances = area_variance * residual / (residual + counts * area_variance)
    sums = np.bincount(sample_area, y - synthetic[sample_rows], len(sizes))
    poor_counts, values = np.zeros(len(area), np.uint8), np.empty(len(area))
    for _ in range(DRAW_COUNT):
        rng.standard_normal(out=values)
        values *= np.sqrt(residual)
        values += synthetic
        values += rng.normal(sums * variances / residual, np.sqrt(variances))[area]
        values[sample_rows] = y
        poor_counts += values < log_threshold
    return np.bincount(area, poor_counts) / (DRAW_COUNT * sizes), fit


def time_bootstrap(x, area, sample_rows, y, log_threshold, replicates, timed_count=3):
    """Return the CPU seconds for `replicates`, and the predicted rates.

    Only `timed_count` replicates are run, and their time is scaled up.
    """
    rng, start = np.random.default_rng(1), time.process_time()
    rates, (beta, area_variance, residual) = predict_rates(
        rng, x, area, sample_rows, y, log_threshold
    )
    middle, sizes, squares = time.process_time(), np.bincount(area), 0.0
    for _ in range(timed_count):
        effects = rng.normal(0, np.sqrt(area_variance), len(sizes))
        values = rng.normal(x @ beta + effects[area], np.sqrt(residual))
        truth = np.bincount(area, values < log_threshold) / sizes
        inputs = x, area, sample_rows, values[sample_rows], log_threshold
        squares += (predict_rates(rng, *inputs)[0] - truth) ** 2
    per_replicate = (time.process_time() - middle) / timed_count
    return middle - start + replicates * per_replicate, rates
