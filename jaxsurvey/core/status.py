"""Status codes, with which traced code reports why it has no result."""

from enum import IntEnum


class Status(IntEnum):
    """The outcome of a computation. A study counts each as `failed_<name>`."""

    OK = 0
    NOT_FINITE = 1  # an estimate, standard error or limit is NaN or infinite
    NOT_OK = 2  # the result has ok=False, and gives no cause
    NOT_ESTIMATED = 3  # the estimator returned no value for the target
    NOT_CONVERGED = 4  # a ConvergenceError without a more specific status
    SINGULAR = 5
    SEPARATION = 6
    UNMET_CONTROL = 7
    ITERATION_LIMIT = 8
    EMPTY_DOMAIN = 9
    INVALID_DATA = 10  # values that would raise DataError outside a trace
