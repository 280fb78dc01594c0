import jax
import numpy as np
import pytest

import jaxsurvey as js
from jaxsurvey.simulation import Study, external, replay, run


def assert_replay_matches(study, analyze, replicate=3):
    """Compare a stored replicate with the same analysis outside the study."""
    rows = run(study, replicates=4).replicates().query(f"replicate == {replicate}")
    expected = analyze(replay(study, replicate).data).to_frame()
    columns = ["estimate", "se", "lower", "upper"]
    for _, stored in rows.groupby("estimator", observed=True):
        assert stored.target.tolist() == list(expected.index)
        np.testing.assert_allclose(stored[columns], expected[columns], rtol=1e-8)


def test_domain_means_of_a_sampling_design(people):
    def analyze(design):
        return js.mean(design, "y", by="sex")

    study = Study(
        generate=js.sampling.SamplingDesign(people, clusters=["psu"], sizes=[8]),
        estimators={"traced": analyze, "host": external(analyze)},
        truth=analyze(js.Design(people)).estimate,
    )
    assert_replay_matches(study, analyze)


@pytest.mark.slow
def test_coefficients_of_a_generated_table():
    def generate(key, scenario):
        x, noise = jax.random.normal(key, (2, 30))
        columns = {"y": 1 + x / 2 + noise, "x": x, "g": np.arange(30) % 2}
        return js.Table(columns, levels={"g": ["a", "b"]})

    def analyze(table):
        return js.glm(js.Design(table), "y ~ x + g")

    truth = {"x": 0.5, "Intercept": 1.0}
    with pytest.raises(js.SurveyError, match=r"target 'g.*b.*', for which there is no"):
        run(Study(generate=generate, estimators={"glm": analyze}, truth=truth))
    study = Study(
        generate=generate, estimators={"glm": analyze}, truth=truth | {"g[T.b]": 0.0}
    )
    assert_replay_matches(study, analyze)
