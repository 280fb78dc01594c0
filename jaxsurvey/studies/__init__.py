"""The built-in studies, and studies described by a config."""

from jaxsurvey.studies.config_registry import built_in_names, built_in_path
lazy from jaxsurvey.studies.loading import Job, load

__all__ = ["Job", "built_in_names", "built_in_path", "load"]
