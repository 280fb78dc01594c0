"""Figures from Mendelson and Elliott's slides on Bayesian allocation from a pilot."""

# Percentage by which RMSE exceeds that of bayes_prediction, for the first size
# measure. Rows are b = 0, 0.5, 1, 1.5 and 2; columns are the six scenarios.
RMSE_INCREASE = {
    "neyman_ht": (
        (65, 32, 175, 72, 69, 77),
        (44, 18, 138, 44, 51, 36),
        (46, 24, 127, 35, 40, 28),
        (52, 24, 139, 41, 51, 38),
        (64, 44, 159, 75, 68, 62),
    ),
    "cochran_ratio": (
        (19, 10, 18, 32, 29, 40),
        (7, 3, 0, 2, 12, 7),
        (6, 7, 3, 1, 4, 3),
        (11, 9, 5, 5, 6, 5),
        (23, 21, 23, 25, 24, 29),
    ),
}

# Mean and deviation of each stratum's sample size in population 25.
POPULATION_25 = {"size_measure": 1, "b": 2.0, "scenario": 1}
ALLOCATIONS_25 = {
    "neyman_ht": ((149, 48), (90, 20), (76, 16), (85, 17), (101, 22)),
    "cochran_ratio": ((135, 50), (92, 22), (80, 19), (85, 19), (107, 24)),
    "bayes_prediction": ((112, 19), (98, 17), (85, 15), (91, 15), (114, 19)),
}
