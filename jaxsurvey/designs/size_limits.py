"""The size limit of analyses that store one derivative for each estimate and row."""

from jaxsurvey.core.errors import SurveyError
from jaxsurvey.designs.design import Design

MAX_DERIVATIVES = 1 << 28


def check_derivative_count(design: Design, estimate_count: int, remedy: str) -> None:
    """Refuse an analysis whose derivatives would take more than 2 GiB."""
    if estimate_count * len(design.table) > MAX_DERIVATIVES:
        raise SurveyError(
            f"{estimate_count:,} estimates on {len(design.table):,} rows exceed the "
            f"limit of {MAX_DERIVATIVES:,} for their product. {remedy}"
        )
