"""Design-based estimators. `arrays` has their forms for `jit`, `vmap` and `grad`."""

from jaxsurvey.descriptive import arrays

__all__ = ["arrays"]
