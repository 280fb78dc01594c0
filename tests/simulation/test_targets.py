from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from example_studies import assert_same

import jaxsurvey as js
from jaxsurvey.core.status import Status
from jaxsurvey.simulation import (
    BatchedStudy,
    Chunk,
    EachKey,
    Group,
    Study,
    external,
    grid,
    load,
    replay,
    run,
)

BASE = Study(
    generate=lambda key, _: jax.random.normal(key, (5,)),
    estimators={"first": lambda y: y[0]},
    truth=0.0,
)


def build_record(y, status=0):
    """A traced result with three named elements, at 10, 20 and 30."""
    estimate = y[:3] + jnp.array([10, 20, 30])
    index = pd.Index(["b", "c", "a"])
    return SimpleNamespace(
        estimate=estimate, se=jnp.ones(3), index=index, status=status
    )


def list_rows(study):
    """List the summary's rows, without compiling."""
    results = replay(study, 0).results.dropna(subset="estimate")
    targets = [scenario["target"] for scenario in study.batched().scenarios]
    assert list(results.index.unique("target")) == targets
    return [(*labels, truth) for labels, truth in results.truth.items()]


@pytest.mark.parametrize(
    ("estimator", "truth", "expected"),
    [
        (build_record, {"a": 3, "b": 1, "c": 2, "d": 4}, {"b": 1, "c": 2, "a": 3}),
        (build_record, pd.Series({"a": 3, "b": 1, "c": 2}), {"b": 1, "c": 2, "a": 3}),
        (build_record, lambda y, s: jnp.arange(3), {"b": 0, "c": 1, "a": 2}),
        (build_record, 7, {"b": 7, "c": 7, "a": 7}),
        (build_record, {"a": 3, "b": None, "c": 2}, {"c": 2, "a": 3}),
        (lambda y: y[:2], lambda y, s: np.array([5, 6]), {0: 5, 1: 6}),
        (lambda y: (y[:2], y[:2] ** 2), {"q": 1, "p": 2}, {"q": 1, "p": 2}),
        (lambda y: y[0], {"only": 1}, {"only": 1}),
        (lambda y: {"z": y[0], "a": (y[1], 1.0)}, [1, 2], {"z": 1, "a": 2}),
        (
            lambda y: {"fit": build_record(y), "mean": y.mean()},
            {"mean": 9, "fit": {"a": 3, "b": 1, "c": 2}},
            {"fit: b": 1, "fit: c": 2, "fit: a": 3, "mean": 9},
        ),
        (
            external(
                lambda y: pd.DataFrame({"estimate": y[:2], "status": "ok"}, [7, 3])
            ),
            {3: 1, "7": 2},
            {7: 2, 3: 1},
        ),
        (
            external(
                lambda y: {"m": js.mean(js.Design({"y": y}), "y"), "top": y.max()}
            ),
            {"top": 1, "m": pd.Series({"y": 2})},
            {"m": 2, "top": 1},
        ),
        (
            external(
                lambda y: pd.Series(
                    y[:2], pd.MultiIndex.from_tuples([(1, "u"), (2, "v")])
                )
            ),
            {(2, "v"): 1, (1, "u"): 2},
            {"1, u": 2, "2, v": 1},
        ),
    ],
)
def test_targets_follow_the_result_and_find_their_truth(estimator, truth, expected):
    study = replace(BASE, estimators={"e": estimator}, truth=truth)
    assert list_rows(study) == [(name, "e", value) for name, value in expected.items()]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"truth": {"a": 1, "b": 2}}, "target 'c', for which there is no truth.*None"),
        ({"truth": [1, 2]}, "no truth"),
        ({"truth": dict.fromkeys("abc")}, "has no target"),
        ({"scenarios": [{"target": 1}]}, "own column 'target'"),
        (
            {"estimators": {"e": build_record, "f": jnp.mean}},
            "'f' gave one number where 3",
        ),
        (
            {"estimators": {"e": lambda y: (y[:2], y[0])}},
            "2 estimates, but 1 values of se",
        ),
        (
            {"estimators": {"e": external(lambda y: {"x": y[0]})}, "truth": {"y": 0}},
            "target 'x', for which there is no truth",
        ),
    ],
)
def test_mismatched_targets_are_refused_before_any_work(changes, message):
    with pytest.raises(js.SurveyError, match=message):
        replace(BASE, **{"estimators": {"e": build_record}} | changes).batched()


def test_each_target_is_scored_and_fails_by_its_own_cause(tmp_path):
    traces = []

    def fit(y):
        traces.append(1)
        causes = jnp.array([Status.EMPTY_DOMAIN, 0, Status.SEPARATION])
        return build_record(y, causes * (y[3] > 0))

    study = replace(
        BASE,
        scenarios=grid(shift=[0.0, 1.0]),
        traced="shift",
        share="shift",
        estimators={"fit": fit, "part": lambda y: {"c": 20 + y[1]}},
        truth=lambda y, s: {"a": 30, "b": 10, "c": 20 + s["shift"]},
    )
    results = run(study, replicates=400, out=tmp_path)
    summary, rows = results.summary(), load(tmp_path).replicates()
    assert len(traces) == 1
    assert list(summary)[:3] == ["shift", "target", "estimator"]
    assert summary.target.tolist() == ["b", "c", "c", "a"] * 2
    np.testing.assert_allclose(summary.bias, [0, 0, 0, 0, 0, -1, -1, 0], atol=0.25)
    failed = summary.failed[0]
    assert 160 < failed < 240
    assert summary.failed_empty_domain.tolist() == [failed, 0, 0, 0] * 2
    assert summary.failed_separation.tolist() == [0, 0, 0, failed] * 2
    assert "failed_not_estimated" not in summary
    assert len(rows) == 8 * 400
    assert rows.failure_cause.value_counts().to_dict() == {
        "empty_domain": 2 * failed,
        "separation": 2 * failed,
    }
    stored = rows.query("replicate == 17 and shift == 1").set_index(
        ["target", "estimator"]
    )
    again = replay(study, 17, scenario={"shift": 1.0}).results.loc[stored.index]
    np.testing.assert_allclose(again, stored[again.columns], atol=1e-13)
    assert "Empty domain" in (tmp_path / "report.html").read_text("utf-8")


def test_a_result_is_scored_on_its_own_interval():
    def estimate(y):
        return js.mean(js.Design({"y": y}), "y")

    study = replace(BASE, estimators={"mean": external(estimate)}, level=0.9)
    rows = run(study, replicates=4).replicates()
    assert "target" not in rows
    # Student's t with four degrees of freedom; the normal quantile is 1.645.
    np.testing.assert_allclose((rows.upper - rows.estimate) / rows.se, 2.13184679)


def test_a_convergence_error_fails_only_its_replicate():
    def estimate(y):
        if y[0] > 0.5:
            raise js.ConvergenceError("no fit")
        if y[0] < -0.5:
            error = js.DataError("no rows")
            error.status = Status.EMPTY_DOMAIN
            raise error
        return y[0]

    rows = run(BASE.with_estimators(fit=external(estimate)), replicates=64).replicates()
    draws = rows.estimate[:64].to_numpy()
    expected = np.select(
        [draws > 0.5, draws < -0.5], ["not_converged", "empty_domain"], ""
    )
    assert rows.failure_cause[64:].astype(object).fillna("").tolist() == list(expected)


def test_estimators_take_a_key_and_the_scenario():
    estimators = {
        "key": lambda y, key: jax.random.normal(key, (5,))[0],
        "positional": lambda y, k, s: s["n"] + jax.random.normal(k),
        "keyword": lambda y, *, scenario: scenario["n"],
        "default": lambda y, key=4.0: key,
        "host": external(lambda y, scenario, rng: scenario["n"] + rng.normal()),
    }
    study = replace(BASE, scenarios=grid(n=[3, 6]), traced="n").with_estimators(
        **estimators
    )
    results = run(study, replicates=400)
    bias = results.summary().bias.to_numpy().reshape(2, -1)
    np.testing.assert_allclose(bias, [[0, 0, 3, 3, 4, 3], [0, 0, 6, 6, 4, 6]], atol=0.2)
    rows = results.replicates(scenario=1)
    draws = rows.estimate.to_numpy().reshape(6, -1)
    assert (abs(np.corrcoef(draws[[0, 1, 2, 5]]) - np.eye(4)) < 0.2).all()
    np.testing.assert_allclose(
        replay(study, 9, scenario=1).results.estimate, draws[:, 9]
    )


def generate_frame(rng, scenario):
    size = rng.integers(3, scenario["n"])
    groups = rng.choice(["common", "rare"], size, p=[0.8, 0.2])
    return pd.DataFrame({"y": rng.normal(size=size) + (groups == "rare"), "g": groups})


def test_generate_can_be_external(tmp_path):
    study = Study(
        scenarios=grid(n=[8]),
        generate=external(generate_frame),
        estimators={"mean": lambda frame: frame.groupby("g").y.mean()},
        truth=lambda frame, scenario: {"rare": 1.0, "common": 0.0},
    )
    run(study, replicates=30, out=tmp_path)
    results = run(study, replicates=100, out=tmp_path)
    assert_same(results, run(study, replicates=100, chunk_size=7))
    summary = results.summary().set_index("target")
    assert 20 < summary.failed_not_estimated["rare"] < 50
    assert (abs(summary.bias) < 4 * summary.bias_mcse).all()
    data = replay(study, 17).data
    stored = results.replicates().query("replicate == 17").set_index("target").estimate
    assert stored.dropna().to_dict() == data.groupby("g").y.mean().to_dict()


def test_a_convergence_error_in_an_external_generate_fails_its_replicate():
    def generate(rng, scenario):
        if (draws := rng.normal(size=2))[1] > -0.5:
            raise js.ConvergenceError("no weights")
        return draws

    summary = run(replace(BASE, generate=external(generate)), replicates=200).summary()
    assert 120 < summary.failed_not_converged[0] == summary.failed[0] < 160


def test_an_added_estimator_matches_targets_by_name_or_else_by_position():
    def simulate(key, inputs):
        y = jax.random.normal(key, (2,))
        return Chunk(y[:, None], np.nan, np.nan, np.nan, 0.0, data=[y])

    group = Group([{"target": "intercept"}, {"target": "slope"}], EachKey(simulate))
    study = BatchedStudy(groups=[group], estimators=["own"]).with_estimators(
        named=lambda y: {"slope": y[1], "intercept": y[0]},
        reordered=external(lambda y: pd.Series(y[::-1], ["slope", "intercept"])),
        other_names=external(lambda y: pd.Series(y, ["const", "x1"])),
    )
    estimates = (
        run(study, replicates=4).replicates().estimate.to_numpy().reshape(2, 4, 4)
    )
    assert (estimates == estimates[:, :1]).all()


POPULATION = pd.Series(np.arange(100.0))


@pytest.mark.parametrize(
    ("generate", "message"),
    [
        (lambda key, _: POPULATION.sample(5).to_numpy(), "do not depend on the key"),
        (lambda key, _: jnp.ones(5) + 0 * len(jax.random.split(key)), "do not depend"),
        (
            lambda key, _: jax.random.normal(key, (5,)) + POPULATION.sample(5).mean(),
            "key alone",
        ),
        (
            lambda key, _: jax.random.normal(key) + np.random.default_rng().random(5),
            "key alone",
        ),
        (external(lambda rng, _: POPULATION.sample(5).to_numpy()), "for the same rng"),
        (external(lambda rng, _: np.ones(5)), "do not depend on the key"),
    ],
)
def test_data_that_do_not_come_from_the_key_are_refused(generate, message):
    with pytest.raises(js.SurveyError, match=message):
        replace(BASE, generate=generate).batched()


def test_fixed_data_are_accepted_where_the_key_is_used():
    def generate(key, scenario):
        return jax.random.choice(key, np.random.default_rng(1).random(50), (5,))

    assert replace(BASE, generate=generate).batched().names == ["first"]
    resample = {"resample": lambda y, key: jax.random.choice(key, y)}
    fixed = replace(BASE, generate=lambda key, _: jnp.arange(5.0), estimators=resample)
    assert fixed.batched().names == ["resample"]


def test_the_report_of_500_targets_leads_with_the_worst(tmp_path):
    index = pd.Index([f"area {i}" for i in range(500)])

    def estimate(y):
        return SimpleNamespace(estimate=y.at[321].add(3), se=jnp.ones(500), index=index)

    study = Study(
        generate=lambda key, _: jax.random.normal(key, (500,)),
        estimators={"direct": estimate, "scaled": lambda y: estimate(y / 2)},
        truth=pd.Series(0.0, index),
    )
    results = run(study, replicates=50, out=tmp_path)
    assert len(results.summary()) == 1000
    assert len(repr(results).splitlines()) == 5
    unfolded = (tmp_path / "report.html").read_text("utf-8").partition("<details>")[0]
    assert unfolded.count("<tr>") < 50
    assert unfolded.count("<circle") == 800
    assert "area 321" in unfolded.partition("lowest coverage")[2].split("</tr>")[1]
