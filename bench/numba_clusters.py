"""The study `informative_clusters` as a Numba loop, timed beside the built-in one.

The loop generates only the sampled rows, works from each cluster's sufficient
statistics, and has hand-written derivatives. It gives every estimate and standard
error, but no effective degrees of freedom or limits, and it stores nothing.

Usage: python numba_clusters.py [REPLICATES]
"""

import json
import sys
import time

import numba
import numpy as np

import jaxsurvey as js
from jaxsurvey.studies.informative_clusters.samples import TRUTH

compile_function = numba.njit(fastmath=True, error_model="numpy")
CLUSTERS, UNITS = 100, 100
ONE, X, Y, XX, XY, YY = range(6)
# Each design's unit probabilities, unit tilt, cluster odds, and any fixed row count.
DESIGNS = {
    "units_10": (np.full(CLUSTERS, 0.1), 0.5, 1.0, 0),
    "units_30": (np.full(CLUSTERS, 0.3), 0.5, 1.0, 0),
    "units_unequal": (np.geomspace(4, 60, CLUSTERS) / UNITS, 0.5, 1.0, 0),
    "clusters": (np.ones(CLUSTERS), 0.0, 2.0, 30),
}
FIT_INDICES = [0, 1, 2, 3, 4, 2, 5, 6, 7]  # the weighted h-likelihood is pseudo-ML


@compile_function
def draw_moments(random, probability, tilt, odds, row_count, moments, weights):
    """Fill `moments` (power of the unit weight, product, cluster) and `weights`."""
    moments[:] = 0.0
    for i in range(CLUSTERS):
        is_positive = random.random() * (1 + odds) > 1
        effect = abs(random.standard_normal()) * (0.5**0.5) * (2 * is_positive - 1)
        count = row_count or random.binomial(UNITS, probability[i])
        count *= count > 1
        weights[i] = (10 / odds if is_positive else 10.0) * (count > 0)
        positive_count = random.binomial(count, (1 + tilt) / 2)
        for sign, n in ((1.0, positive_count), (-1.0, count - positive_count)):
            sx = sy = sxx = sxy = syy = 0.0
            for _ in range(n):
                x = random.standard_normal()
                y = 1 + x + effect + sign * abs(random.standard_normal())
                sx, sy = sx + x, sy + y
                sxx, sxy, syy = sxx + x * x, sxy + x * y, syy + y * y
            factor, weight = 1.0, 1 / (probability[i] * (1 + tilt * sign))
            for power in range(3):
                for k, total in enumerate((float(n), sx, sy, sxx, sxy, syy)):
                    moments[power, k, i] += factor * total
                factor *= weight


@compile_function
def solve_two(a, b, c, first, second):
    determinant = a * c - b * b
    return (c * first - b * second) / determinant, (
        a * second - b * first
    ) / determinant


@compile_function
def compute_errors(jacobian, scores, weights, errors):
    """Fill `errors` with those of the sandwich, whose weighted scores add up to 0."""
    inverse, count = np.linalg.inv(jacobian), (weights > 0).sum()
    for k in range(4):
        total = 0.0
        for i in range(CLUSTERS):
            value = inverse[k, 0] * scores[0, i] + inverse[k, 1] * scores[1, i]
            value += inverse[k, 2] * scores[2, i] + inverse[k, 3] * scores[3, i]
            total += (weights[i] * value) ** 2
        errors[k] = np.sqrt(total * count / (count - 1))


@compile_function
def fit_pseudo(m, factors, weights, scores, result):
    """Take Newton steps in tau^2 / sigma^2, with the other parameters profiled out."""
    n = sx = sy = sxx = sxy = syy = 0.0
    for i in range(CLUSTERS):
        w = weights[i] * factors[i]
        n, sx, sy = n + w * m[ONE, i], sx + w * m[X, i], sy + w * m[Y, i]
        sxx, sxy, syy = sxx + w * m[XX, i], sxy + w * m[XY, i], syy + w * m[YY, i]
    ratio, a, b, sigma2 = 0.3, 0.0, 0.0, 1.0
    for _ in range(100):
        p, px, py, pxx, pxy, pyy = n, sx, sy, sxx, sxy, syy
        for i in range(CLUSTERS):
            t, tx, ty = m[ONE, i], m[X, i], m[Y, i]
            k = weights[i] * factors[i] ** 2 * ratio / (1 + ratio * factors[i] * t)
            p, px, py = p - k * t * t, px - k * t * tx, py - k * t * ty
            pxx, pxy, pyy = pxx - k * tx * tx, pxy - k * tx * ty, pyy - k * ty * ty
        a, b = solve_two(p, px, pxx, py, pxy)
        sigma2 = (pyy - a * py - b * pxy) / n
        squares = trace = cubes = trace_squares = 0.0
        for i in range(CLUSTERS):
            d = factors[i] / (1 + ratio * factors[i] * m[ONE, i])
            g2 = (d * (m[Y, i] - a * m[ONE, i] - b * m[X, i])) ** 2 / sigma2
            w, q = weights[i], d * m[ONE, i]
            squares, trace = squares + w * g2, trace + w * q
            cubes, trace_squares = cubes + w * g2 * q, trace_squares + w * q * q
        curvature = max(2 * cubes - trace_squares - squares**2 / n, trace_squares / 2)
        step = (squares - trace) / curvature
        ratio = max(ratio + step, ratio / 10)
        if abs(step) < 1e-10:
            break
    h00 = h01 = h11 = h02 = h12 = h22 = h23 = 0.0
    for i in range(CLUSTERS):
        f, w = factors[i], weights[i]
        t, tx = f * m[ONE, i], f * m[X, i]
        r = f * m[Y, i] - a * t - b * tx
        xr = f * (m[XY, i] - b * m[XX, i]) - a * tx
        rr = f * (m[YY, i] - a * m[Y, i] - b * m[XY, i]) - a * r - b * xr
        d = 1 / (1 + ratio * t)
        scores[0, i] = d * r / sigma2
        scores[1, i] = (xr - ratio * d * tx * r) / sigma2
        scores[2, i] = ((d * r) ** 2 / sigma2 - d * t) / 2
        scores[3, i] = ((rr - ratio * d * r * r) / sigma2 - t) / 2
        h00, h01 = h00 + w * d * t, h01 + w * d * tx
        h11 += w * (f * m[XX, i] - ratio * d * tx * tx)
        h02, h12 = h02 + w * d * d * r * t, h12 + w * d * d * r * tx
        h22 += w * (d**3 * r * r * t - sigma2 * (d * t) ** 2 / 2)
        h23 += w * (d * r) ** 2 / 2
    rows = (h00, h01, h02, 0.0), (h01, h11, h12, 0.0), (h02, h12, h22, h23)
    jacobian = np.array((*rows, (0.0, 0.0, h23, n * sigma2 / 2))) / sigma2
    for k in range(4):  # from (ratio, log sigma^2) to (tau^2, sigma^2)
        jacobian[k, 3] = (jacobian[k, 3] - ratio * jacobian[k, 2]) / sigma2
        jacobian[k, 2] /= sigma2
    result[0, 0], result[0, 1], result[0, 2], result[0, 3] = (
        a,
        b,
        ratio * sigma2,
        sigma2,
    )
    compute_errors(jacobian, scores, weights, result[1])


@compile_function
def fit_em(moments, weights, is_corrected, has_unit_intercept, work, scores, result):
    """Iterate the EM. Its errors treat the pooled unit variance as known."""
    m, m2 = moments[1], moments[2]
    mean_x, mean_y, inverse_sizes = work[0], work[1], work[2]
    n = sx = sy = sxx = sxy = syy = wxx = wxy = wyy = df = bread = meat = centre = 0.0
    total_weight = weights.sum()
    for i in range(CLUSTERS):
        w, t, t2 = weights[i], m[ONE, i] + 1e-100, m2[ONE, i] + 1e-200
        mx, my = m[X, i] / t, m[Y, i] / t
        mean_x[i], mean_y[i], inverse_sizes[i] = mx, my, t2 / (t * t)
        n, sx, sy = n + w * t, sx + w * m[X, i], sy + w * m[Y, i]
        sxx, sxy, syy = sxx + w * m[XX, i], sxy + w * m[XY, i], syy + w * m[YY, i]
        within, k = (
            m2[XX, i] - 2 * mx * m2[X, i] + mx * mx * t2,
            w * moments[0, 0, i] / t2,
        )
        wxx += k * within
        wxy += k * (m2[XY, i] - mx * m2[Y, i] - my * m2[X, i] + mx * my * t2)
        wyy += k * (m2[YY, i] - 2 * my * m2[Y, i] + my * my * t2)
        df += w * (moments[0, 0, i] - 1)
        bread, meat = bread + w * (m[XX, i] - mx * m[X, i]), meat + w * w * within
        centre += w * mx / total_weight
    if is_corrected:
        for i in range(CLUSTERS):
            inverse_sizes[i] += (mean_x[i] - centre) ** 2 * meat / bread**2
    a, b = solve_two(n, sx, sxx, sy, sxy)
    tau2 = sigma2 = pooled = (syy - a * sy - b * sxy) / n / 2
    for _ in range(10_000):
        pooled = (wyy - 2 * b * wxy + b * b * wxx) / df
        r, xr = sy - a * n - b * sx, sxy - a * sx - b * sxx
        squares, mean, second = syy - a * sy - b * sxy - a * r - b * xr, 0.0, 0.0
        for i in range(CLUSTERS):
            direct, variance = mean_y[i] - a - b * mean_x[i], pooled * inverse_sizes[i]
            k, w = tau2 / (tau2 + variance), weights[i]
            effect, wt = k * direct, w * m[ONE, i]
            mean += w * effect
            second += w * (effect * effect + k * variance)
            r, xr = r - wt * effect, xr - wt * mean_x[i] * effect
            squares += wt * (effect * (effect - 2 * direct) + k * variance)
        step_a, step_b = solve_two(n, sx, sxx, r, xr)
        if not has_unit_intercept:
            step_a += mean / total_weight - r / n
        second, squares = second / total_weight, squares / n
        change = max(
            abs(step_a), abs(step_b), abs(second - tau2), abs(squares - sigma2)
        )
        a, b, tau2, sigma2 = a + step_a, b + step_b, second, squares
        if change < 1e-10:
            break
    jacobian = np.zeros((4, 4))
    for i in range(CLUSTERS):
        w, t, mx = weights[i], m[ONE, i], mean_x[i]
        direct, variance = mean_y[i] - a - b * mx, pooled * inverse_sizes[i]
        precision = 1 / (tau2 + variance)
        k, g, rest = tau2 * precision, precision * direct, variance * precision
        xr = m[XY, i] - a * m[X, i] - b * m[XX, i]
        rr = m[YY, i] - a * m[Y, i] - b * m[XY, i] - a * t * direct - b * xr
        scale, tx = t * variance if has_unit_intercept else 1.0, t * (mx - sx / n)
        within_xr, within_xx = xr - t * mx * direct, m[XX, i] - t * mx * mx
        scores[0, i], scores[1, i] = scale * g, within_xr + tx * variance * g
        scores[2, i] = g * g - precision
        scores[3, i] = rr + t * ((rest**2 - 1) * direct**2 + k * variance - sigma2)
        factors = scale, tx * variance, 2 * g, 2 * t * variance**2 * g
        for row in range(4):
            factor = w * factors[row] * precision
            jacobian[row, 0] += factor
            jacobian[row, 1] += factor * mx
            jacobian[row, 2] += factor * g
        jacobian[1, 1] += w * within_xx
        jacobian[2, 2] -= w * precision**2
        jacobian[3, 1] += 2 * w * within_xr
        jacobian[3, 2] -= w * t * rest**2
    jacobian[3, 3] = n
    result[0, 0], result[0, 1], result[0, 2], result[0, 3] = a, b, tau2, sigma2
    compute_errors(jacobian, scores, weights, result[1])


@compile_function
def simulate_design(random, probability, tilt, odds, row_count, replicates):
    """Return an array (replicate, fit, estimate or error, target)."""
    results, moments = np.empty((replicates, 8, 2, 4)), np.empty((3, 6, CLUSTERS))
    weights, ones = np.empty(CLUSTERS), np.ones(CLUSTERS)
    scores, work = np.empty((4, CLUSTERS)), np.empty((3, CLUSTERS))
    for result in results:
        draw_moments(random, probability, tilt, odds, row_count, moments, weights)
        weighted, is_sampled = moments[1], np.sign(weights)
        for i in range(CLUSTERS):
            work[0, i] = moments[0, ONE, i] / (weighted[ONE, i] + 1e-100)
            work[1, i] = weighted[ONE, i] / (moments[2, ONE, i] + 1e-100)
        fit_pseudo(moments[0], ones, is_sampled, scores, result[0])
        fit_pseudo(weighted, ones, weights, scores, result[1])
        fit_pseudo(weighted, work[0], weights, scores, result[2])
        fit_pseudo(weighted, work[1], weights, scores, result[3])
        fit_pseudo(weighted, weights, is_sampled, scores, result[4])
        for k in range(3):
            fit_em(moments, weights, k == 1, k == 2, work, scores, result[5 + k])
    return results


def run_loop(replicates):
    random = np.random.default_rng(1)
    return {
        name: simulate_design(random, *design, replicates)[:, FIT_INDICES]
        for name, design in DESIGNS.items()
    }


def run_study(replicates):
    job = js.studies.load("informative_clusters", replicates=replicates)
    return job.run(workers=1, progress=False, device="cpu")


def time_added_replicates(run, replicates):
    """Return the CPU microseconds of one more replicate of a design, and a result."""
    seconds, small = [], 25
    for count in (small, small, small + replicates):  # the first run compiles
        start = time.process_time()
        result = run(count)
        seconds.append(time.process_time() - start)
    return (seconds[2] - seconds[1]) / replicates / len(DESIGNS) * 1e6, result


def main():
    replicates = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    loop_time, loop = time_added_replicates(run_loop, replicates)
    study_time, study = time_added_replicates(run_study, replicates)
    summary = study.summary()
    # The summary's rows are in the order (design, target, estimator).
    values = np.stack(list(loop.values())).transpose(3, 1, 0, 4, 2)
    estimates, errors = values.reshape(2, -1, len(summary))
    truth = summary["target"].map(TRUTH)
    differences = estimates.mean(0) - (truth + summary["bias"])
    se_ratios = errors.mean(0) / estimates.std(0)
    report = {
        "numba_microseconds": loop_time,
        "jaxsurvey_microseconds": study_time,
        "max_bias_z": (differences / summary["bias_mcse"] / 2**0.5).abs().max(),
        "max_se_ratio_difference": (se_ratios - summary["se_ratio"]).abs().max(),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
