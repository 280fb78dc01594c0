"""Execute a traced program with NumPy, or with XLA once compiling is cheaper."""

from jaxsurvey.core.execution.random_rules import create_key
from jaxsurvey.core.execution.tiers import jit, use_tier

__all__ = ["create_key", "jit", "use_tier"]
