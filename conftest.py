"""Settings for the tests and the examples in docstrings."""

import gc
import os
import tempfile

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest
from hypothesis import settings

from jaxsurvey.core.execution import use_tier

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
settings.load_profile("seeded")
gc.set_threshold(200_000)  # tracing makes many objects, and little garbage

# Compiling takes most of the time, so a run's modules and workers share their code.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _compiled = tempfile.TemporaryDirectory()
    os.environ["COMPILED_TESTS"] = _compiled.name
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    jax.config.update("jax_compilation_cache_dir", os.environ["COMPILED_TESTS"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_addoption(parser):
    parser.addoption(
        "--tier",
        choices=["auto", "numpy", "xla"],
        default="auto",
        help="the execution tier of every estimator",
    )


@pytest.fixture(autouse=True, scope="session")
def _select_tier(request):
    with use_tier(request.config.getoption("--tier")):
        yield


def pytest_unconfigure():
    if "PYTEST_XDIST_WORKER" not in os.environ:
        _compiled.cleanup()


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Kept for a whole run, it passes Linux's limit on memory maps, and XLA crashes."""
    yield
    jax.clear_caches()
    gc.collect()
