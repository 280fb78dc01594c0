"""A user's `Density` as a regression family for `glm`."""

import pickle
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy.linalg import block_diag

from jaxsurvey.core import linear, newton
from jaxsurvey.core.density import Density
from jaxsurvey.core.errors import SurveyError
from jaxsurvey.core.families import Family, Predictors, Rows
from jaxsurvey.core.linear import Regression


@dataclass(frozen=True)
class DensityFamily(Family):
    """Its predictors are the linear one, followed by the density's extra parameters.

    Families with equal `identity` share compiled code. A `density` that cannot be
    pickled, such as one made of lambdas, is None after unpickling.
    """

    density: Density | None = field(default=None, compare=False)
    identity: Hashable = None

    @classmethod
    def from_density(cls, density: Density) -> Self:
        """Trace it anew: `jit` would keep old values of the globals that it reads."""
        density.check_functions()
        family = cls("density", "custom", density=density)
        eta = np.zeros((1 + len(density.extra), 2))
        programs = [jax.make_jaxpr(family.loglik)(eta, eta[0])]
        if density.mean is not None:
            try:
                programs.append(jax.make_jaxpr(family.mean)(eta))
            except Exception as error:
                raise SurveyError(
                    "`mean` must be written in jax.numpy, as a function of eta and the "
                    f"`extra` parameters. It raised: {error}"
                ) from error
        identity = [
            (str(program), *(np.asarray(each).tobytes() for each in program.consts))
            for program in programs
        ]
        starts = tuple((name, float(value)) for name, value in density.extra.items())
        return cls("density", "custom", density=density, identity=(*identity, starts))

    def __getstate__(self) -> dict[str, Any]:
        try:
            pickle.dumps(self.density)
        except pickle.PicklingError, AttributeError, TypeError:
            return vars(self) | {"density": None}
        return vars(self)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _get_density(self) -> Density:
        if self.density is None:
            raise SurveyError(
                "This fit was pickled without its Density, whose functions cannot be "
                "pickled. Define them at the top level of a module."
            )
        return self.density

    def _name_extra(self, eta: Predictors) -> dict[str, Rows]:
        return dict(zip(self._get_density().extra, eta[1:], strict=True))

    def loglik(self, eta: Predictors, y: Rows) -> Rows:
        return self._get_density().log_density(y, eta[0], **self._name_extra(eta))

    def log_density(self, eta: Predictors, dispersion: Any, y: Rows) -> Rows:
        return self.loglik(eta, y)

    def mean(self, eta: Predictors) -> Predictors:
        if (compute_mean := self._get_density().mean) is None:
            raise SurveyError(
                "This needs the expected outcome: give the Density a `mean`, or use "
                'predict(scale="link").'
            )
        return jnp.broadcast_to(
            compute_mean(eta[0], **self._name_extra(eta)), eta[:1].shape
        )

    def _choose_start(self, data: Regression, weights: Rows) -> Any:
        """Take the best start among those of an identity link, a log link and zero."""
        x, y = data.x, data.y
        level = weights @ y / weights.sum()
        targets = jnp.stack(
            [y, jnp.full_like(y, jnp.log(jnp.where(level > 0, level, 1.0)))]
        )
        targets -= 0.0 if data.offset is None else data.offset
        slopes = newton.solve_symmetric((x * weights) @ x.T, (x * weights) @ targets.T)
        extra = np.array(list(self._get_density().extra.values()), float)
        candidates = jnp.hstack(
            [jnp.pad(slopes.T, ((1, 0), (0, 0))), np.tile(extra, (3, 1))]
        )

        def evaluate(theta: Any) -> Any:
            terms = self.loglik(linear.predictors(self, theta, x, data.offset), y)
            return jnp.where(weights != 0, weights * terms, 0.0).sum()

        values = jax.vmap(evaluate)(candidates)
        return candidates[jnp.argmax(jnp.where(jnp.isfinite(values), values, -jnp.inf))]

    def fit(
        self, data: Regression, weights: Rows, start: Any = None
    ) -> tuple[Any, Any, Any]:
        """Return the parameters, whether they are a strict maximum, and the Hessian."""

        def compute_derivatives(inputs: Any, theta: Any) -> tuple[Any, ...]:
            value, gradient, hessian = linear.derivatives(self, theta, *inputs)
            return value, gradient, hessian, hessian

        start = self._choose_start(data, weights) if start is None else start
        solution, hessian = newton.minimize_with_aux(
            compute_derivatives, (data, weights), start, jnp.abs(weights).sum()
        )
        return solution.theta, solution.ok & newton.is_regular(hessian), hessian


def replace_family(model: Any, density: Density, link: str | None) -> Any:
    """Give a `GLMSpecification` of a numeric outcome this density's parameters."""
    if link is not None:
        raise SurveyError(f"A `Density` takes no `link`, but got {link!r}.")
    if shared := [name for name in density.extra if name in model.names]:
        raise SurveyError(
            f"`extra` has {shared}, which also names a coefficient. Rename it."
        )
    count = len(density.extra)
    return model._replace(
        family=DensityFamily.from_density(density),
        names=[*model.names, *density.extra],
        back=block_diag(model.back, np.eye(count)),
        shift=np.pad(model.shift, (0, count)),
    )
