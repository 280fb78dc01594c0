"""One design of the nonprobability study as a Numba loop: the baseline to beat.

Like the study, a replicate draws both Poisson samples and fits four likelihoods from
the true coefficients, with sandwich errors for the coefficients and the mean. The
generator is inlined, derivatives are by hand, each Newton step is one fused pass, and
there is no line search.
"""

import numba
import numpy as np

compiled = numba.njit(fastmath=True, error_model="numpy")
# For each likelihood: its odds offset, constant, weight offset, and whether it is ILR.
METHODS = np.array([[0, 0, 1, 0], [0, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]], float)


@compiled
def draw_poisson(counter, probability, units):
    """Select units with SplitMix64 and no branch, and return their number."""
    count = 0
    for unit in range(len(probability)):
        z = (counter + np.uint64(unit)) * np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        u = np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53
        units[count] = unit
        count += u < probability[unit]
    return count


@compiled
def sum_derivatives(intercept, slope, x, q, weight, offset, constant, odds, scores):
    """Add up a sample's gradient and information. `weight` is None for volunteers."""
    for i in range(len(x)):  # on its own, so that the next loop vectorises
        odds[i] = np.exp(-intercept - slope * x[i])
    g0 = g1 = h00 = h01 = h11 = 0.0
    for i in range(len(x)):
        ratio = q[i] * odds[i]
        shifted = ratio + q[i] * offset
        if weight is None:
            score = ratio / (constant + shifted)
            curvature = score * (1 - score)
        else:
            share = ratio / (shifted * (1 + shifted))
            score = -weight[i] * q[i] * share
            curvature = score * (1 - share * (1 + 2 * shifted))
        scores[i] = score
        g0, g1 = g0 + score, g1 + score * x[i]
        h00, h01 = h00 + curvature, h01 + curvature * x[i]
        h11 += curvature * x[i] * x[i]
    return np.array([g0, g1, h00, h01, h11])


@compiled
def fit_method(method, x, y, q, reference_x, reference_q, weight, buffers, result):
    offset, constant, weight_offset, _ = method
    odds, scores, reference_odds, reference_scores = buffers
    intercept, slope = -2.5, 1.0
    for _ in range(50):
        g0, g1, h00, h01, h11 = sum_derivatives(
            intercept, slope, x, q, None, offset, constant, odds, scores
        ) + sum_derivatives(
            intercept,
            slope,
            reference_x,
            reference_q,
            weight,
            offset,
            constant,
            reference_odds,
            reference_scores,
        )
        determinant = h00 * h11 - h01 * h01
        i00, i01, i11 = h11 / determinant, -h01 / determinant, h00 / determinant
        step0, step1 = i00 * g0 + i01 * g1, i01 * g0 + i11 * g1
        intercept, slope = intercept + step0, slope + step1
        if abs(step0) + abs(step1) < 1e-5:
            break
    size = total = 0.0
    for i in range(len(x)):
        size += odds[i] + weight_offset
        total += (odds[i] + weight_offset) * y[i]
    mean, d0, d1 = total / size, 0.0, 0.0
    for i in range(len(x)):
        d0, d1 = d0 + (y[i] - mean) * odds[i], d1 + (y[i] - mean) * odds[i] * x[i]
    k0, k1 = i00 * d0 + i01 * d1, i01 * d0 + i11 * d1
    v0 = v1 = variance = 0.0
    for i in range(len(x)):
        scale = max(1 - 1 / (odds[i] + weight_offset), 0.0)
        z = (y[i] - mean) * (odds[i] + weight_offset) - scores[i] * (k0 + k1 * x[i])
        variance += scale * z * z
        v0 += scale * (scores[i] * (i00 + i01 * x[i])) ** 2
        v1 += scale * (scores[i] * (i01 + i11 * x[i])) ** 2
    for i in range(len(reference_x)):
        square = (1 - 1 / weight[i]) * reference_scores[i] ** 2
        variance += square * (k0 + k1 * reference_x[i]) ** 2
        v0 += square * (i00 + i01 * reference_x[i]) ** 2
        v1 += square * (i01 + i11 * reference_x[i]) ** 2
    result[:] = mean, variance**0.5 / size, intercept, slope, v0**0.5, v1**0.5


@compiled
def simulate(x, y, participation, inclusion, replicates):
    """The result has axes (replicate, method, figure), with the mean first."""
    size, results = len(x), np.empty((replicates, len(METHODS), 6))
    units, ones = np.empty(size + 1, np.int64), np.ones(size)
    buffers = np.empty(size), np.empty(size), np.empty(size), np.empty(size)
    for replicate in range(replicates):
        counter = np.uint64(2 * size * replicate + 1)
        rows = units[: draw_poisson(counter, participation, units)]
        volunteer_x, volunteer_y, volunteer_q = x[rows], y[rows], inclusion[rows]
        rows = units[: draw_poisson(counter + np.uint64(size), inclusion, units)]
        reference_x, reference_q = x[rows], inclusion[rows]
        weight = 1 / reference_q
        for index, method in enumerate(METHODS):
            fit_method(
                method,
                volunteer_x,
                volunteer_y,
                volunteer_q if method[3] else ones,
                reference_x,
                reference_q if method[3] else ones,
                weight,
                buffers,
                results[replicate, index],
            )
    return results
