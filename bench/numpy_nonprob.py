"""The nonprobability study's replicate as a plain NumPy Newton loop.

Derivatives are by hand, and there is no line search. Like ours, it gives each of
four methods' coefficients and mean with sandwich errors.
"""

import numpy as np


def differentiate_pseudo(eta, _rate, is_volunteer):
    if is_volunteer:
        return np.ones_like(eta), None
    p = 1 / (1 + np.exp(-eta))
    return -p, p * (1 - p)


def differentiate_stacked(eta, _rate, is_volunteer):
    p = 1 / (1 + np.exp(-eta))
    return is_volunteer - p, p * (1 - p)


def differentiate_ilr(eta, rate, is_volunteer):
    p = 1 / (1 + np.exp(-eta))
    share, complement = p / (p + rate), 1 - p
    score = (is_volunteer - share) * complement
    return score, share * (1 - share) * complement**2 + score * p


def estimate_mean(term, weights, volunteer_x, reference_x, y, rates, inclusion):
    theta = np.array([-2.1, 0.0])
    for _ in range(50):
        a, curvature_a = term(theta @ volunteer_x, rates[0], True)
        b, curvature_b = term(theta @ reference_x, rates[1], False)
        b = b * weights
        hessian = (reference_x * (curvature_b * weights)) @ reference_x.T
        if curvature_a is not None:
            hessian += (volunteer_x * curvature_a) @ volunteer_x.T
        step = np.linalg.solve(hessian, volunteer_x @ a + reference_x @ b)
        theta += step
        if abs(step).max() < 1e-6:
            break
    odds = np.exp(-theta @ volunteer_x)
    w = odds if term is differentiate_stacked else 1 + odds
    mean, inverse = w @ y / w.sum(), np.linalg.inv(hessian)
    k, scale = inverse @ (volunteer_x @ ((y - mean) * odds)), np.maximum(1 - 1 / w, 0)
    variance = scale @ ((y - mean) * w - a * (k @ volunteer_x)) ** 2
    variance += (1 - inclusion) @ (b * (k @ reference_x)) ** 2
    meat = (volunteer_x * (scale * a**2)) @ volunteer_x.T + (
        reference_x * ((1 - inclusion) * b**2)
    ) @ reference_x.T
    return mean, np.sqrt(variance) / w.sum(), *theta, *np.diag(inverse @ meat @ inverse)


def simulate_replicate(random, x, y, participation, inclusion):
    c, r = (
        np.flatnonzero(random.random(len(p)) < p) for p in (participation, inclusion)
    )
    volunteer_x, reference_x = (np.stack([x[rows] ** 0, x[rows]]) for rows in (c, r))
    known, w = (inclusion[c], inclusion[r]), 1 / inclusion[r]
    y, inclusion = y[c], inclusion[r]
    return [
        estimate_mean(term, weights, volunteer_x, reference_x, y, rates, inclusion)
        for term, weights, rates in (
            (differentiate_pseudo, w, (1, 1)),
            (differentiate_stacked, w, (1, 1)),
            (differentiate_ilr, w, (1, 1)),
            (differentiate_ilr, 1.0, known),
        )
    ]
