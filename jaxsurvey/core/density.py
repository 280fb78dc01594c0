"""An outcome distribution that a user writes once, for any regression family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsurvey.core.errors import SurveyError


@dataclass(frozen=True, eq=False)
class Density:
    """A distribution of your own, written in `jax.numpy` for arrays.

    Parameters
    ----------
    log_density, cdf
        Functions `(y, eta, **extra)` of the outcome and the linear predictor. The
        second is needed where a two-phase design has `cuts`.
    extra
        Starting values of any other parameters, which must be unbounded.
    mean
        A function `(eta, **extra)` that gives the expected outcome. `glm` needs it for
        predictions on the response scale and for predictive margins.

    Examples
    --------
    >>> from jax.scipy.stats import logistic
    >>> Density(logistic.logpdf, cdf=logistic.cdf).extra
    {}
    """

    log_density: Callable[..., Array]
    cdf: Callable[..., Array] | None = None
    extra: Mapping[str, float] = field(default_factory=dict)
    mean: Callable[..., Array] | None = None

    def check_functions(self) -> None:
        """Raise `SurveyError` unless both functions can be traced row by row."""
        rows = jax.ShapeDtypeStruct((3,), jnp.result_type(float))
        for name in ("log_density", "cdf")[: 1 + (self.cdf is not None)]:
            try:
                call = partial(jax.eval_shape, getattr(self, name), rows, rows)
                shape = call(**dict.fromkeys(self.extra, rows)).shape
            except Exception as error:
                raise SurveyError(
                    f"`{name}` must be written in jax.numpy, as a function of y, eta "
                    f"and the `extra` parameters. It raised: {error}"
                ) from error
            if shape != rows.shape:
                raise SurveyError(f"`{name}` must give one value for each row.")
