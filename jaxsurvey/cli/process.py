"""Settings that suit a process of our own, and that a library must not impose."""

import atexit
import gc
import os
from pathlib import Path

lazy import jax


def prepare() -> None:
    """Keep compiled code between runs, unless JAX's own variables say otherwise."""
    # BLAS threads compete with the workers, and can stall batched solves.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and tracing make many lasting objects, which are no use to search for
    # garbage, least of all on the way out.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            cache = Path(home, "jaxsurvey")
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code
        except OSError, RuntimeError:
            return
        jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
