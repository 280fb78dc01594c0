import html
import re
from dataclasses import replace

import jax.numpy as jnp
import markdown
import numpy as np
import pandas as pd
import pytest
from example_studies import ONE, STUDY, TWO, assert_same

import jaxsurvey as js
from jaxsurvey.simulation import external, grid, load, replay, run
from jaxsurvey.simulation.reporting.plots import NestedLoopPlot, ZipPlot
from jaxsurvey.simulation.reporting.text_tables import TextTable


def estimate_separate_ratio(data):
    x, y = (
        jnp.bincount(data["stratum"], data[v], length=len(data["counts"])) for v in "xy"
    )
    return data["counts"] @ (data["mean_x"] * y / x) / data["counts"].sum()


def estimate_total(data):
    return data["weight"] @ data["y"]


def estimate_hajek(data):
    return estimate_total(data) / data["weight"].sum()


def fit_weighted_line(data):
    slope, intercept = np.polyfit(data["x"], data["y"], 1, w=data["weight"] ** 0.5)
    return np.array([intercept, slope, np.nan])


def group_estimates(results):
    return dict(list(results.replicates().groupby("estimator", observed=True).estimate))


def test_an_estimator_outside_jax_sees_the_same_draws():
    outside = external(lambda y: (y.mean(), y.std(ddof=1) / len(y) ** 0.5))
    study = replace(STUDY, share="mu").with_estimators(outside=outside)
    summary = run(study, replicates=70).summary()
    inside, outside = (
        summary[summary.estimator == name].select_dtypes("number").to_numpy()
        for name in ("mean", "outside")
    )
    np.testing.assert_allclose(outside, inside, atol=1e-7)


def test_an_estimator_that_raises_is_named_and_finished_partitions_stay(tmp_path):
    draws = run(replace(ONE, estimators={"y": lambda y: y[0]}), replicates=300)
    failing_value = draws.replicates().estimate[200]

    def fail_once(y):
        return 1 / int(abs(y[0] - failing_value) > 1e-9)

    study = ONE.with_estimators(fragile=external(fail_once))
    with pytest.raises(
        js.SurveyError, match=r"'fragile' failed at replicate 200 .*Zero"
    ):
        run(study, replicates=300, out=tmp_path, workers=1)
    assert len(list(tmp_path.glob("replicates/*.parquet"))) == 3


def test_a_replay_is_eager_and_gives_the_stored_replicate():
    received = []

    def record_data(y):
        received.append(y)
        return y.max()

    study = STUDY.with_estimators(top=record_data, low=external(np.min))
    rows = run(study, replicates=20, seed=5).replicates().query("n == 30 and mu == 0")
    again = replay(study, 17, scenario={"n": 30, "mu": 0}, seed=5)
    stored = rows[rows.replicate == 17][again.results.columns]
    np.testing.assert_allclose(again.results, stored, atol=1e-14)
    np.testing.assert_array_equal(received[-1], again.data)
    with pytest.raises(js.SurveyError, match="matches 2 scenarios"):
        replay(study, 0, scenario={"n": 30})


def test_an_estimator_joins_the_allocation_study_from_its_config(cli, tmp_path, firms):
    firms.assign(costs=firms.sales**2).to_csv(tmp_path / "firms.csv")
    (tmp_path / "s.toml").write_text(
        'study = "allocation"\nreplicates = 20\npilot = 30\nn = 90\n'
        '[frame]\npath = "firms.csv"\nsize = "staff"\noutcomes = ["sales", "costs"]\n'
        'strata = "region"\n[estimators]\n'
        'mine = "test_comparing:estimate_separate_ratio"'
    )
    code, output, _ = cli("run", "s.toml")
    assert code == 0
    assert "Ranked by RMSE" in output
    estimates = group_estimates(load("results/s"))
    np.testing.assert_allclose(estimates["mine"], estimates["bayes_ratio"])


def test_an_estimator_joins_the_calibration_study():
    job = js.studies.load("calibration_coverage", n=25, replicates=20)
    job = job.with_estimators(mine=estimate_total, outside=external(estimate_total))
    estimates = group_estimates(job.run())
    np.testing.assert_allclose(estimates["mine"], estimates["horvitz_thompson"])
    np.testing.assert_allclose(estimates["outside"], estimates["horvitz_thompson"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "estimator", "equivalent"),
    [
        ("bayesian_allocation", estimate_separate_ratio, None),
        ("informative_clusters", lambda data: jnp.full(4, data["y"].mean()), None),
        ("nonprobability", lambda data: jnp.full(3, estimate_hajek(data)), None),
        ("pps_clusters", estimate_hajek, "hajek"),
        ("small_areas", lambda data: data["y"][data["area"]], "direct"),
        ("two_phase", external(fit_weighted_line), "weighted_known"),
    ],
)
def test_an_estimator_joins_any_built_in_study(name, estimator, equivalent, tmp_path):
    job = js.studies.load(name, replicates=4).with_estimators(mine=estimator)
    estimates = group_estimates(job.run(out=tmp_path))
    assert "mine" in (tmp_path / "report.html").read_text("utf-8")
    values = estimates["mine"].notna().to_numpy()
    assert values.mean() > 0.6
    if equivalent:
        np.testing.assert_allclose(
            estimates["mine"][values], estimates[equivalent][values], atol=1e-7
        )
    again = job.replay(3).results.estimate["mine"]
    assert again == pytest.approx(estimates["mine"].iloc[3])


@pytest.mark.parametrize("share", [(), "mu"])
def test_the_rankings_error_is_its_spread_between_runs(share):
    study = replace(TWO, share=share)
    results = run(study, replicates=40_000)
    assert results.ranking().index.tolist() == ["mean", "half"]
    ratio, mcse = results.ranking().loc["half"].iloc[:2]
    assert abs(ratio - 2**0.5) < 4 * mcse
    rows = results.replicates()
    squares = (
        ((rows.estimate - rows.truth) ** 2).to_numpy().reshape(2, 2, 400, 100).mean(-1)
    )
    batches = (squares[:, 1] / squares[:, 0]).prod(0) ** 0.25
    assert mcse == pytest.approx(batches.std() / 20, rel=0.12)


def test_an_estimator_that_skips_a_scenario_ranks_last():
    study = TWO.with_estimators(
        partial=lambda y: jnp.where(y.mean() < 2.5, 0.01, jnp.nan)
    )
    ranking = run(study, replicates=50).ranking()
    assert ranking.index[-1] == ranking.relative_rmse.idxmin() == "partial"


def test_a_run_stops_at_the_precision_asked_for(tmp_path):
    options = {"replicates": 10**6, "precision": {"bias": 0.005}, "out": tmp_path}
    results = run(ONE, **options)
    count = results.manifest["replicates"]
    assert results.summary().bias_mcse.max() <= 0.005
    assert count < 1.5 / 15 / 0.005**2
    assert_same(results, run(ONE, replicates=count))
    assert_same(run(ONE, **options), results)
    with pytest.warns(js.SurveyWarning, match="Allow more replicates"):
        short = run(ONE, replicates=300, precision={"coverage": 0.001})
    assert not short.manifest["precision"]["reached"]


def test_a_grid_in_the_config_sets_the_scenarios(tmp_path):
    (path := tmp_path / "s.toml").write_text(
        'study = "example_studies:STUDY"\n[grid]\nmu = [1, 2, 3]'
    )
    assert js.studies.load(path).study.scenarios == grid(n=[10, 30], mu=[1, 2, 3])

    job = js.studies.load("calibration_coverage", replicates=5, grid={"n": [20, 30]})
    plain = js.studies.load("calibration_coverage", replicates=5, n=[20, 30])
    assert job.study.scenarios == plain.study.scenarios
    areas = js.studies.load("small_areas", variances=1, grid={"censored": [0.1, 0.3]})
    assert areas.study.scenarios == grid(censored=[0.1, 0.3], variance=[1])
    assert areas.study.groups[0].inputs[1] < areas.study.groups[1].inputs[1]
    for source, values, message in [
        (path, {"m": [1]}, "Did you mean 'mu'"),
        (path, {"mu": 1}, "grid.mu must be a list"),
        ("small_areas", {"area": [30]}, "Did you mean 'areas'"),
        ("small_areas", {"seed": [1, 2]}, "cannot vary"),
        ("small_areas", {"frame": {"b": [1]}}, "no section 'frame'"),
        ("informative_clusters", {"bayes": [False, True]}, "change the estimators"),
    ]:
        with pytest.raises(js.SurveyError, match=message):
            js.studies.load(source, grid=values)


def test_exported_labels_stay_text():
    label = r"[a](b) *c* _d_ e_f | <i>&amp; `g` $h$ \input{x} 5% #"
    table = TextTable(label, ["name", "value"], [[label, "1.0"]])
    page = markdown.markdown(table.markdown(), extensions=["tables"])
    text = html.unescape(re.sub("<[^>]+>", "", page))
    assert text.count(label) == 2
    assert set(re.findall(r"<(\w+)", page)) == {
        "p",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    escaped = (
        r"{[}a{]}(b) {*}c{*} \_d\_ e\_f \textbar{} \textless{}i\textgreater{}\&amp; "
        r"\textasciigrave{}g\textasciigrave{} \$h\$ \textbackslash{}input\{x\} 5\% \#"
    )
    assert rf"{escaped} & 1.0 \\" in table.latex().splitlines()
    assert rf"\caption{{{escaped}}}" in table.latex()
    repeated = TextTable("", ["a_b", "a_b"], [["1", "2"]])
    assert r"a\_b & a\_b \\" in repeated.latex().splitlines()


def test_the_report_exports_its_tables_and_draws_both_plots(cli, tmp_path):
    rmse = run(TWO, replicates=40, out="out").summary().rmse[0]
    for form, start in (
        ("markdown", "| 10 | 0.0 | mean |"),
        ("latex", "10 & 0.0 & mean"),
    ):
        lines = cli("report", "out", "--tables", form)[1].splitlines()
        assert f"{rmse:.4g}" in next(line for line in lines if line.startswith(start))
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert (page.count("Nested-loop plot"), page.count("Zip plot")) == (2, 1)


def test_a_zip_plot_puts_the_worst_miss_on_top():
    estimate = np.array([3.0, 0.0, -2.0, 0.5])
    rows = pd.DataFrame(
        {"estimate": estimate, "lower": estimate - 1, "upper": estimate + 1}
    )
    (panel,) = ZipPlot("", [("e", "", rows.assign(truth=0.0))], 0.95).compute_geometry()
    assert panel["covering"] == "M82 131.2H138M96 93.8H152"
    assert panel["missing"] == "M26 56.2H82M166 18.8H220"


def test_a_nested_loop_plot_orders_scenarios_by_their_columns():
    scenarios = [{"a": a, "b": b, "c": 0} for a, b in ("xu", "yu", "xv", "yv")]
    series = {"e": np.array([0.0, np.nan, 4.0, 8.0])}
    drawing = NestedLoopPlot("", scenarios, series, 0.0).compute_geometry()
    assert drawing["lines"][0][2] == "M56.0 228.0H232.0V118.0H408.0M584.0 8.0H760.0"
    assert [label for label, *_ in drawing["factors"]] == ["a: x, y", "b: u, v"]
