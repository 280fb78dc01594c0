"""Small invented datasets, for the manual and for trying things out."""

import numpy as np
import pandas as pd


def households(seed: int = 1) -> pd.DataFrame:
    """1,500 of about 100,000 people: 25 in each of 6 villages of 10 strata.

    Outcomes are there even where `responded` is false.
    """
    random, rows = np.random.default_rng(seed), 1500
    village, age = np.arange(rows) // 25, random.integers(18, 81, rows)
    sex, local = random.choice(["f", "m"], rows), random.normal(0, 0.15, 60)[village]
    level = 9.6 + 0.01 * age + 0.1 * (sex == "m") + local
    visits = random.poisson(np.exp(0.02 * age + local)) * (random.random(rows) < 0.7)
    return pd.DataFrame(
        {
            "region": np.array(["North", "East", "South"])[village // 6 % 3],
            "stratum": village // 6,
            "village": village,
            "weight": random.uniform(45, 88, 60)[village].round(1),
            "sex": sex,
            "age": age,
            "income": random.lognormal(level, 0.4).round(),
            "visits": visits,
            "responded": random.logistic(size=rows) < 0.025 * age - 0.5,
        }
    )


def panel(seed: int = 1) -> pd.DataFrame:
    """About 2,000 volunteers from the population of `households`, mostly young."""
    random = np.random.default_rng([seed, 1])
    people = pd.concat(map(households, random.integers(2**32, size=67).tolist()))
    joined = random.logistic(size=len(people)) < (
        -2.2 - 0.035 * people["age"] - 0.4 * (people["sex"] == "m")
    )
    columns = ["region", "sex", "age", "income", "visits"]
    return people.loc[joined, columns].reset_index(drop=True)


def pupils(seed: int = 1) -> pd.DataFrame:
    """Pupils of 60 of 400 schools, drawn in proportion to their 100,000 pupils."""
    random = np.random.default_rng(seed)
    size = random.gamma(6, 250 / 5, 60).round()
    district = np.arange(60) // 4
    school = np.repeat(range(60), random.integers(8, 25, 60))
    level = (
        np.log(size / 250)
        + random.normal(0, 0.4, 15)[district]
        + random.normal(0, 0.4, 60)
    )
    hours = random.normal(size=len(school)).round(2)
    score = level[school] + random.normal(0.5, 0.3, 60)[school] * hours
    return pd.DataFrame(
        {
            "district": district[school],
            "school": school,
            "size": size[school],
            "school_weight": (100_000 / 60 / size)[school],
            "pupil_weight": (size / np.bincount(school))[school],
            "hours": hours,
            "score": (50 + 10 * (score + random.normal(size=len(school)))).round(),
            "passed": 1 * (random.logistic(size=len(school)) < score),
        }
    )


def cohort(seed: int = 1) -> pd.DataFrame:
    """5,000 people, whose `marker` is measured mostly if `pressure` is extreme."""
    random, rows = np.random.default_rng(seed), 5000
    age, marker = random.integers(40, 80, rows), random.normal(size=rows)
    pressure = 100 + 0.5 * age + 6 * marker + random.normal(0, 12, rows)
    measured = random.random(rows) < np.where(
        (pressure <= 110) | (pressure > 150), 0.5, 0.06
    )
    return pd.DataFrame(
        {
            "age": age,
            "screen": np.where(marker + random.normal(size=rows) > 0, "high", "low"),
            "pressure": pressure,
            "measured": measured,
            "marker": np.where(measured, marker, np.nan),
        }
    )


def counties(seed: int = 1) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A sample of farms, 3 to 10 in each of 55 counties; and a table of all 60."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "county": [f"{code:02}" for code in range(1, 61)],
            "farms": random.integers(100, 900, 60),
            "acres": random.uniform(60, 160, 60).round(1),
        }
    )
    farms = table[:55].loc[np.repeat(range(55), random.integers(3, 11, 55))]
    acres = farms["acres"] * random.gamma(16, 1 / 16, len(farms))
    level = 20 + 2 * acres + random.normal(0, 30, 60)[farms.index]
    sample = {
        "county": farms["county"],
        "weight": farms["farms"] / farms.groupby("county")["farms"].transform("size"),
        "acres": acres.round(1),
        "harvest": random.normal(level, 30).round(),
    }
    return pd.DataFrame(sample).reset_index(drop=True), table


def generate_health_survey(seed: int = 1) -> pd.DataFrame:
    """Generate 3,000 adults: 40 in each of 3 clusters of 25 strata, with follow-up.

    `sex` is coded 1 (male) or 2 (female), and `smoking` 1 (never), 2 (former) or
    3 (current). `bmi` is missing in about 5% of rows. `months` is the time from the
    interview to death, if `died` is 1, or else to the end of follow-up.
    """
    random, row_count = np.random.default_rng([seed, 2]), 3000
    cluster, age = np.arange(row_count) // 40, random.integers(20, 85, row_count)
    sex, effect = random.integers(1, 3, row_count), random.normal(0, 0.25, 75)[cluster]
    latent = random.logistic(size=row_count) - 0.4 * (sex == 2) + effect
    smoking = 1 + np.digitize(latent, [0, 1.2])
    bmi = random.normal(25 + 0.04 * age + 2 * effect, 4)
    risk = 0.05 * (age - 50) + 0.3 * (smoking - 1) - 0.3 * (sex == 2) + effect
    lifetime = random.exponential(900 * np.exp(-risk))
    follow_up = random.uniform(72, 144, row_count)
    log_odds = risk + 0.08 * (bmi - 27) - 1
    return pd.DataFrame(
        {
            "stratum": cluster // 3,
            "cluster": cluster,
            "weight": (
                random.uniform(600, 1800, 75)[cluster] / (1 + (age >= 60))
            ).round(),
            "age": age,
            "sex": sex,
            "smoking": smoking,
            "bmi": np.where(random.random(row_count) < 0.05, np.nan, bmi.round(1)),
            "income": random.lognormal(10.3 - effect - 0.1 * smoking, 0.55).round(),
            "hypertension": 1 * (random.logistic(size=row_count) < log_odds),
            "months": np.ceil(np.minimum(lifetime, follow_up)),
            "died": 1 * (lifetime <= follow_up),
        }
    )
