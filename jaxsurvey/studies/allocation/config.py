"""The keys of an allocation study's config."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from jaxsurvey.allocation.encoding import check_exponent
from jaxsurvey.studies.settings import (
    Count,
    FileSettings,
    Listed,
    Names,
    Number,
    Settings,
)


def _validate_exponent(value: Any) -> Any:
    return value if value == "estimate" else check_exponent(value)


type PerStratum = Number | str | dict[str, Number] | None
type PerTarget = Number | dict[str, Number] | None
Violation = Literal["intercept", "curvature", "skewed_errors", "outliers", "wrong_b"]
_JOINT_KEYS = (
    "domains",
    "budget",
    "target_cv",
    "target_se",
    "loss_weights",
    "prior",
    "costs",
    "minimum",
    "maximum",
    "response_rate",
)


class FrameConfig(FileSettings):
    size: str
    outcomes: Names
    strata: Annotated[tuple[Count | str, ...], Listed] = ()
    cuts: list[Number] | None = None
    take_all: Annotated[tuple[int | str, ...], Listed] = ()
    take_all_above: Number | None = None
    b: Annotated[float | Literal["estimate"], BeforeValidator(_validate_exponent)] = 1.0
    domains: Annotated[tuple[str, ...], Listed] | None = None
    budget: Number | None = None
    target_cv: PerTarget = None
    target_se: PerTarget = None
    loss_weights: PerTarget = None
    prior: dict[str, Any] | None = None
    costs: PerStratum = None
    minimum: PerStratum = None
    maximum: PerStratum = None
    response_rate: PerStratum = None

    def list_joint_keys(self) -> list[str]:
        """The keys given that ask for one allocation for all outcomes."""
        return [key for key in _JOINT_KEYS if getattr(self, key) is not None]

    def list_numeric_columns(self) -> list[str]:
        def list_names(value: Any) -> list[str]:
            if isinstance(value, dict):
                return [name for item in value.values() for name in list_names(item)]
            return [value] if isinstance(value, str) else []

        options = self.prior, self.costs, self.minimum, self.maximum, self.response_rate
        return [self.size, *self.outcomes, *list_names(dict(enumerate(options)))]


class Config(Settings):
    pilot: Count = 75
    n: Count = 500
    extra_strategies: Annotated[
        tuple[Literal["pps_greg", "draper_guttman", "rao_ghangurde"], ...], Listed
    ] = ()
    violations: Annotated[tuple[Violation, ...], Listed] = ()
    violation_strength: Annotated[Number, Field(gt=0, le=3)] = 1.0
    frame: FrameConfig | None = None
