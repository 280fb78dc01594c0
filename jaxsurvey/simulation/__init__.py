"""Run a Monte Carlo study, and read its results."""

from jaxsurvey.simulation.batched import BatchedStudy, Chunk, EachKey, Group
from jaxsurvey.simulation.engine import run
from jaxsurvey.simulation.estimator_adapter import external
from jaxsurvey.simulation.replaying import Replicate, replay
from jaxsurvey.simulation.results import Results, load
from jaxsurvey.simulation.study import Study, grid

__all__ = [
    "BatchedStudy",
    "Chunk",
    "EachKey",
    "Group",
    "Replicate",
    "Results",
    "Study",
    "external",
    "grid",
    "load",
    "replay",
    "run",
]
