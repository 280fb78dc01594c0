"""The allocation study as a Numba loop: the baseline that bench/run.py times.

Each strategy draws a sample of its own in O(n), and nothing is saved.
Usage: python numba_study.py POPULATIONS.npz REPLICATES [--inline-rng] [--cache]
"""

import json
import sys
import time

import numba
import numpy as np

INLINE_RNG = "--inline-rng" in sys.argv
compiled = numba.njit(cache="--cache" in sys.argv, fastmath=True, error_model="numpy")
X, Y, XX, XY, YY, SPREAD, WXX, WXY, WYY = range(9)


@compiled
def add_sample(units, order, start, count, n, weighted, state, sums):
    """Partial Fisher-Yates; the order stays a permutation, so it is never reset."""
    sx = sy = sxx = sxy = syy = spread = wxx = wxy = wyy = 0.0
    counter = state[0]
    for i in range(n):
        if INLINE_RNG:  # SplitMix64
            counter += np.uint64(0x9E3779B97F4A7C15)
            z = (counter ^ (counter >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            u = np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53
        else:
            u = np.random.random()  # noqa: NPY002
        here = start + i
        there = here + int(u * (count - i))
        unit = order[there]
        order[there] = order[here]
        order[here] = unit
        x, y = units[unit, 0], units[unit, 1]
        sx, sy, sxx, sxy, syy = sx + x, sy + y, sxx + x * x, sxy + x * y, syy + y * y
        if weighted:
            w = units[unit, 3]
            spread += units[unit, 2]
            wxx, wxy, wyy = wxx + w * x * x, wxy + w * x * y, wyy + w * y * y
    state[0] = counter
    sums[X], sums[Y], sums[XX], sums[XY], sums[YY] = sx, sy, sxx, sxy, syy
    sums[SPREAD], sums[WXX], sums[WXY], sums[WYY] = spread, wxx, wxy, wyy


@compiled
def apportion(weights, n, counts, shares, sizes):
    sizes[:] = 0  # nonzero once pinned at a bound
    pinned = True
    while pinned:
        left, weight, excess = float(n), 0.0, 0.0
        for h in range(len(counts)):
            left -= sizes[h]
            weight += weights[h] * (sizes[h] == 0)
        for h in range(len(counts)):
            shares[h] = sizes[h] if sizes[h] else left * weights[h] / weight
            excess += shares[h] - min(max(shares[h], 4), counts[h])
        pinned = False
        for h in range(len(counts)):
            if sizes[h] == 0 and excess >= 0 and shares[h] > counts[h]:
                sizes[h], pinned = counts[h], True
            elif sizes[h] == 0 and excess <= 0 and shares[h] < 4:
                sizes[h], pinned = 4, True
    for h in range(len(counts)):
        sizes[h] = int(shares[h])
        shares[h] -= sizes[h]
    for _ in range(n - sizes.sum()):
        h = shares.argmax()
        sizes[h] += 1
        shares[h] = -1


@compiled
def loss(n, count, noise, slope):
    return (n - 1) / (n - 3) * (count - n) * (noise + (count - n) * slope / n)


@compiled
def exchange(sizes, counts, noise, slope):
    while True:
        best, worst, to, away = 0.0, 1e300, 0, 0
        for h in range(len(counts)):
            n, rest = sizes[h], (counts[h], noise[h], slope[h])
            now = loss(n, *rest)
            if n < counts[h] and now - loss(n + 1, *rest) > best:
                best, to = now - loss(n + 1, *rest), h
            if n > 4 and loss(n - 1, *rest) - now < worst:
                worst, away = loss(n - 1, *rest) - now, h
        if to == away or best <= worst * (1 + 1e-9):
            return
        sizes[to] += 1
        sizes[away] -= 1


@compiled
def variance_about(s, n, slope):
    squares = s[YY] - 2 * slope * s[XY] + slope * slope * s[XX]
    return (squares - (s[Y] - slope * s[X]) ** 2 / n) / (n - 1)


@compiled
def model_variance(s, n):
    return (s[WYY] - s[WXY] ** 2 / s[WXX]) / (n - 3)


@compiled
def simulate(units, counts, means, pilot, n, replicates, state):
    """Estimates and standard errors, by replicate and strategy, for one population."""
    strata = len(counts)
    order = np.arange(len(units)).astype(np.int32)
    starts = np.cumsum(counts) - counts
    s, shares = np.empty(9), np.empty(strata)
    noise, slope = np.empty(strata), np.empty(strata)
    weights, sizes = np.empty((6, strata)), np.empty((6, strata), np.int64)
    for k in range(3, 6):
        weights[k] = counts * means[0] ** ((k - 3) / 2)
        apportion(weights[k], n, counts, shares, sizes[k])
    results = np.empty((replicates, 6, 2))
    for r in range(replicates):
        for h in range(strata):
            add_sample(units, order, starts[h], counts[h], pilot, True, state, s)
            v = model_variance(s, pilot)
            noise[h], slope[h] = v * means[1, h], v * means[0, h] ** 2 / means[2, h]
            weights[0, h] = counts[h] * np.sqrt(variance_about(s, pilot, 0.0))
            weights[1, h] = counts[h] * np.sqrt(variance_about(s, pilot, s[Y] / s[X]))
            weights[2, h] = counts[h] * np.sqrt(slope[h])
        for k in range(3):
            apportion(weights[k], n, counts, shares, sizes[k])
        exchange(sizes[2], counts, noise, slope)
        for k in range(6):
            total = variance = 0.0
            for h in range(strata):
                m, count = sizes[k, h], counts[h]
                add_sample(units, order, starts[h], count, m, k == 2, state, s)
                if k == 2:
                    unseen = count * means[0, h] - s[X]
                    total += s[Y] + s[WXY] / s[WXX] * unseen
                    spread = count * means[1, h] - s[SPREAD] + unseen**2 / s[WXX]
                    variance += model_variance(s, m) * spread
                else:
                    ratio = s[Y] / s[X] if k else 0.0
                    total += count * (ratio * means[0, h] if k else s[Y] / m)
                    variance += count * (count - m) / m * variance_about(s, m, ratio)
            results[r, k, 0] = total / len(units)
            results[r, k, 1] = np.sqrt(variance) / len(units)
    return results


def study(populations, replicates):
    """RMSE and coverage for each population and strategy."""
    state, summaries = np.ones(1, np.uint64), []
    pilot, n = int(populations["pilot"]), int(populations["n"])
    for x, ys, bs, counts in zip(
        *(populations[name] for name in ("x", "y", "b", "counts")), strict=True
    ):
        starts = np.cumsum(counts) - counts
        for y, b in zip(ys.T, bs, strict=True):
            spread = x**b
            units = np.column_stack([x, y, spread, 1 / spread])
            terms = np.stack([x, spread, x * x / spread])
            means = np.add.reduceat(terms, starts, axis=1) / counts
            results = simulate(
                units, counts, means, pilot // len(counts), n, replicates, state
            )
            error, se = results[..., 0] - y.mean(), results[..., 1]
            covered = np.abs(error) <= 1.959964 * se
            summaries.append([np.sqrt((error**2).mean(0)), covered.mean(0)])
    return np.array(summaries)


if __name__ == "__main__":
    loaded = dict(np.load(sys.argv[1]))
    study(loaded, 1)  # compile
    began = time.perf_counter()
    rmse = study(loaded, int(sys.argv[2]))[:, 0]
    print(json.dumps({"warm": time.perf_counter() - began, "rmse": rmse.tolist()}))
