"""Scott and Wild's binary logistic fit in plain NumPy, with derivatives by hand."""

import numpy as np


def profile_fit(x, y, stratum, measured, everyone):
    """Newton's method in (beta, Q), from the conditional fit; `x` has rows last."""
    left, sizes, strata = everyone - measured, everyone.sum(1), len(everyone)
    rates = np.log(measured / everyone)
    offset, beta = (rates[:, 1] - rates[:, 0])[stratum], np.zeros(len(x))
    beta[0] = np.log(everyone[:, 1].sum() / everyone[:, 0].sum())
    for _ in range(50):
        p = 1 / (1 + np.exp(-beta @ x - offset))
        step = np.linalg.solve((x * (p * (1 - p))) @ x.T, x @ (y - p))
        beta += step
        if abs(step).max() < 1e-6:
            break
    q, members = everyone[:, 1] / sizes, np.eye(strata)[:, stratum]
    for _ in range(50):
        both = np.stack([1 - q, q], 1)
        mu, first, second = sizes[:, None] - left / both, left / both**2, left / both**3
        first = first * [-1, 1]
        (mu_0, mu_1), (d_0, d_1), (e_0, e_1) = (
            a.T[:, stratum] for a in (mu, first, second)
        )
        chance = 1 / (1 + np.exp(-beta @ x))
        rest = mu_0 + (mu_1 - mu_0) * chance
        p, move = mu_1 * chance / rest, (d_0 + (d_1 - d_0) * chance) / rest
        bend = move**2 + 2 * (e_0 + (e_1 - e_0) * chance) / rest
        mixed = (x * (d_1 * chance / rest - p * move)) @ members.T
        own = np.diag((left / both**2).sum(1) - members @ bend)
        hessian = np.block([[(x * (p * (1 - p))) @ x.T, mixed], [mixed.T, own]])
        score = np.r_[x @ (y - p), (left / both) @ [-1, 1] - members @ move]
        step = np.linalg.solve(hessian, score)
        beta, q = beta + step[: len(x)], q + step[len(x) :]
        if abs(step).max() < 1e-6:
            break
    return beta, np.sqrt(np.diag(np.linalg.inv(hessian))[: len(x)])
