import json
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from example_studies import ONE, STUDY, assert_same, read_files
from scipy import stats

import jaxsurvey as js
from jaxsurvey.simulation import BatchedStudy, Chunk, Group, grid, load, run


def test_summaries_agree_with_theory():
    summary = run(STUDY, replicates=20_000).summary()
    mean, half = (summary[summary.estimator == name] for name in STUDY.estimators)
    coverage = 1 - 2 * stats.t.sf(1.959964, mean.n - 1)
    assert (abs(mean.bias) < 4 * mean.bias_mcse).all()
    assert (abs(mean.rmse - mean.n**-0.5) < 4 * mean.rmse_mcse).all()
    assert (abs(mean.coverage - coverage) < 4 * mean.coverage_mcse).all()
    assert (abs(half.relative_rmse - 2**0.5) < 4 * half.relative_rmse_mcse).all()
    assert (abs(mean.se_ratio - 1) < 4 * mean.se_ratio_mcse).all()
    np.testing.assert_allclose(mean.rejection, np.where(mean.mu, 1, 1 - mean.coverage))
    assert half.coverage.isna().all()
    assert not summary.failed.any()


def test_monte_carlo_errors_are_the_spread_between_independent_runs():
    copies = replace(STUDY, scenarios=grid(n=[10], mu=np.arange(400.0)))
    summary = run(copies, replicates=500).summary()
    for name, measures in {
        "mean": "bias rmse coverage width se_ratio median_error",
        "half": "relative_rmse",
    }.items():
        rows = summary[summary.estimator == name]
        for measure in measures.split():
            assert rows[f"{measure}_mcse"].mean() == pytest.approx(
                rows[measure].std(), rel=0.12
            )


def test_the_summary_is_that_of_the_stored_replicates(tmp_path):
    results = run(STUDY, replicates=301, out=tmp_path, chunk_size=16)
    rows = load(tmp_path).replicates()
    assert rows.replicate.tolist() == list(range(301)) * 8
    error = (rows.estimate - rows.truth).to_numpy().reshape(8, -1)
    saved = pd.read_csv(tmp_path / "summary.csv")
    np.testing.assert_allclose(saved.bias, error.mean(1), atol=1e-14)
    np.testing.assert_allclose(saved.rmse, np.sqrt((error**2).mean(1)))
    np.testing.assert_allclose(saved.bias_mcse, stats.sem(error, axis=1))
    np.testing.assert_allclose(saved.median_error, np.median(error, 1))
    relative = np.where(saved.mu == 5, saved.bias / 5, np.nan)
    np.testing.assert_allclose(saved.relative_bias, relative)
    assert list(saved)[:9] == [
        "n",
        "mu",
        "estimator",
        "replicates",
        "failed",
        "bias",
        "rmse",
        "coverage",
        "width",
    ]
    pd.testing.assert_frame_equal(load(tmp_path).summary(), results.summary())


@pytest.mark.parametrize(("workers", "chunk_size"), [(1, 1), (3, 7), (2, 500)])
def test_workers_and_chunks_change_nothing(workers, chunk_size):
    expected = run(STUDY, replicates=99)
    other = run(STUDY, replicates=99, workers=workers, chunk_size=chunk_size)
    assert_same(other, expected)


def test_a_replicate_depends_on_seed_and_index_alone():
    short, long, other = (
        run(ONE, replicates=count, seed=seed).replicates().estimate[:20]
        for count, seed in ((20, 1), (200, 1), (20, 2**40 + 1))
    )
    np.testing.assert_allclose(short, long, atol=1e-14)
    assert not np.isclose(short, other).any()


def test_only_scenarios_of_a_group_share_their_draws():
    apart = run(STUDY, replicates=50).summary().bias
    shared = run(replace(STUDY, share="mu"), replicates=50).summary().bias
    assert shared[0] == pytest.approx(shared[2])
    assert apart[0] != pytest.approx(apart[2])


def test_traced_columns_compile_once(compilations):
    run(ONE, replicates=8)
    compilations.clear()
    run(replace(STUDY, scenarios=grid(n=[5, 6], mu=[1.0, 2.0, 3.0])), replicates=8)
    assert len(compilations) == 2


def test_failures_are_counted_and_not_redrawn():
    estimators = {
        "plain": jnp.mean,
        "nan": lambda y: jnp.where(y.mean() > 0.1, jnp.nan, y.mean()),
        "flag": lambda y: SimpleNamespace(estimate=y.mean(), ok=y.mean() <= 0.1),
        "no_se": lambda y: (y.mean(), jnp.sqrt(0.1 - y.mean())),
        "always": lambda y: jnp.inf,
    }
    results = run(replace(ONE, estimators=estimators), replicates=20_000)
    summary = results.summary().set_index("estimator")
    some = summary.loc[["nan", "flag", "no_se"]]
    assert some.failed.nunique() == 1
    np.testing.assert_allclose(some.failed / 20_000, 0.292, atol=0.012)
    np.testing.assert_allclose(some.bias, -0.0885, atol=0.004)
    np.testing.assert_allclose(some.relative_rmse, 1)
    assert summary.failed["always"] == 20_000
    assert np.isnan(summary.rmse["always"])
    assert results.replicates().failed.sum() == summary.failed.sum()
    assert summary.failed_not_ok.tolist() == [0, 0, summary.failed["flag"], 0, 0]
    assert summary.failed.equals(summary.failed_not_ok + summary.failed_not_finite)
    causes = results.replicates().failure_cause.value_counts()
    assert causes["not_ok"] == summary.failed["flag"]


def test_own_intervals_and_a_truth_that_varies():
    estimators = {
        "sure": lambda y: (y[0], None, y[0], y[0]),
        "range": lambda y: (0, 1, y[1:].min(), y[1:].max()),
    }
    study = replace(ONE, estimators=estimators, truth=lambda y, scenario: y[0])
    sure, spread = run(study, replicates=5000).summary().itertuples()
    assert (sure.rmse, sure.coverage, sure.width) == (0, 1, 0)
    assert abs(spread.coverage - 28 / 30) < 4 * spread.coverage_mcse


def test_a_batched_study_stores_its_details():
    def simulate(keys, scale):
        draws = scale * jax.vmap(lambda key: jax.random.normal(key, (1, 1, 2)))(keys)
        return Chunk(draws[..., 0], np.nan, np.nan, np.nan, 0.0, {"pair": draws})

    groups = [Group([{"scale": scale}], simulate, scale) for scale in (1.0, 3.0)]
    results = run(BatchedStudy(groups=groups, estimators=["first"]), replicates=2000)
    np.testing.assert_allclose(results.details().pair_2_sd, [1, 3], rtol=0.07)
    assert results.replicates().pair_1.equals(results.replicates().estimate)
    with pytest.raises(js.SurveyError, match="does not broadcast"):
        run(
            BatchedStudy(
                groups=[Group([{}], lambda k, _: Chunk(*[jnp.ones(7)] * 5))],
                estimators=["a"],
            )
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"estimators": {"e": lambda y: y}}, r"'e' gave an array of shape \(30,\)"),
        ({"estimators": {"e": lambda y: (1, 2, 3)}}, "'e' gave 3 values"),
        ({"estimators": {"e": lambda y: None}}, "'e' gave NoneType"),
        (
            {"estimators": {"e": lambda y: 1 if y[0] else 0}},
            "'e' failed in .* jnp.where",
        ),
        ({"estimators": {}}, "needs estimators"),
        ({"generate": lambda key, s: s["m"]}, "generate failed .* KeyError"),
        ({"baseline": "maen"}, "Did you mean 'mean'"),
        ({"truth": "m"}, "Unknown scenario column 'm'"),
        ({"scenarios": [{"n": 1, "mu": 0, "bias": 1}]}, "own column 'bias'"),
        ({"scenarios": [{"n": 1, "mu": 0}, {"n": 1}]}, "Scenario 2"),
        ({"scenarios": [{"n": 1, "mu": "a"}]}, "cannot be traced"),
    ],
)
def test_errors_in_a_study_are_reported_before_anything_is_written(
    changes, message, tmp_path
):
    with pytest.raises(js.SurveyError, match=message):
        run(replace(ONE, **changes), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_another_runs_results_are_replaced_only_on_request(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    run(ONE, replicates=200, out=tmp_path, chunk_size=8)
    run(ONE, replicates=200, out=tmp_path, chunk_size=8)
    before, weights = read_files(tmp_path), np.ones(3000)
    edited = replace(
        ONE, estimators={**ONE.estimators, "half": lambda y: y[0] * weights.sum()}
    )
    for study, seed, reason in [
        (ONE, 2, "another seed"),
        (edited, 1, "another computation"),
    ]:
        with pytest.raises(js.SurveyError, match=reason):
            run(study, replicates=200, seed=seed, out=tmp_path, chunk_size=8)
    assert read_files(tmp_path) == before
    run(ONE, replicates=9, out=tmp_path, overwrite=True)
    assert len(load(tmp_path).replicates()) == 18
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_changed_data_inside_a_study_make_it_another_run(tmp_path):
    def build_study(frame):
        return replace(ONE, generate=lambda key, _: jax.random.choice(key, frame, (4,)))

    frame = np.arange(5000.0)
    run(build_study(frame), replicates=8, out=tmp_path)
    with pytest.raises(js.SurveyError, match="another computation"):
        run(build_study(np.where(frame == 2500, 0, frame)), replicates=8, out=tmp_path)


def test_foreign_files_and_unusable_directories_are_refused(tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(js.SurveyError, match=r"holds 'summary\.csv'"):
        run(ONE, out=tmp_path)
    with pytest.raises(js.SurveyError, match="not an output directory"):
        load(tmp_path)
    manifest = run(ONE, replicates=8, out=tmp_path, overwrite=True).manifest
    next((tmp_path / "replicates").iterdir()).unlink()
    with pytest.raises(js.SurveyError, match="0 of its 16 rows"):
        load(tmp_path).replicates()
    for change, message in [
        ({"complete": False}, "did not finish"),
        ({"format_version": 99}, "Upgrade"),
    ]:
        (tmp_path / "manifest.json").write_text(json.dumps(manifest | change))
        with pytest.raises(js.SurveyError, match=message):
            load(tmp_path)


def test_labels_stay_text(tmp_path):
    label = '=HYPERLINK("x")<script>alert(1)</script>'
    study = replace(
        ONE,
        scenarios=[{"n": 4, "mu": -1.0, "@": label}],
        estimators={label: jnp.mean},
        title=label,
    )
    run(study, replicates=8, out=tmp_path)
    saved = pd.read_csv(tmp_path / "summary.csv").iloc[0]
    assert (saved["'@"], saved.estimator, saved.mu) == (f"'{label}", f"'{label}", -1)
    assert load(tmp_path).summary()["@"][0] == label
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "http" not in page


def test_progress_gives_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(
        "jaxsurvey.simulation.execution.progress._LINE_INTERVAL_SECONDS", 0
    )
    run(ONE, replicates=64, chunk_size=8)
    assert "50% done, 0:00:" in capsys.readouterr().err
    run(ONE, replicates=64, chunk_size=8, progress=False)
    assert not capsys.readouterr().err
