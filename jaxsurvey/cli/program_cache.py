"""Let a repeated run of a built-in study skip tracing, as well as compiling."""

import hashlib
import json
import os
import platform
from dataclasses import replace
from pathlib import Path

import jax

from jaxsurvey.simulation import BatchedStudy
from jaxsurvey.simulation.storage.manifest import get_versions
from jaxsurvey.studies.loading import Job


def _describe_processor() -> str:
    """Compiled code can use any instruction of the processor that it was made on."""
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next(
                line for line in lines if line.startswith(("flags", "Features"))
            )
    except OSError, StopIteration:
        return platform.node()


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def enable_program_cache(job: Job) -> Job:
    """Give a built-in study a directory named after all that determines its programs.

    A study with any code of the user's has no such description, and is left as it is.
    """
    study, cache = job.study, jax.config.values["jax_compilation_cache_dir"]
    is_built_in = ":" not in job.config["study"] and not job.config.get("estimators")
    is_local = bool(cache) and "://" not in cache
    if not (is_built_in and is_local and isinstance(study, BatchedStudy)):
        return job
    environment = (
        get_versions(),
        _describe_processor(),
        {n: v for n, v in os.environ.items() if n.startswith(("JAX_", "XLA_"))},
    )
    sources = map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py")))
    source_hash = hashlib.sha256(b"".join(sources)).hexdigest()
    definition = job.config, study.facts.get("input_hash"), source_hash
    directory = Path(cache, "programs", _hash_json(environment), _hash_json(definition))
    return replace(job, study=replace(study, program_directory=directory))
