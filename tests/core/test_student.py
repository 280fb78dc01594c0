import numpy as np
import pytest
from scipy import stats

from jaxsurvey.core.execution import jit
from jaxsurvey.core.student import compute_t_quantile


@pytest.mark.parametrize("level", [0.1, 0.5, 0.9, 0.95, 0.99, 0.9999])
def test_the_traced_quantile_is_scipys(level, x64):
    df = np.array([*np.geomspace(1, 1e6, 300), np.inf, 0, np.nan])
    actual = jit(compute_t_quantile, static_argnums=0)(level, df)
    np.testing.assert_allclose(actual, stats.t.isf((1 - level) / 2, df), rtol=1e-10)
