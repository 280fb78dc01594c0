"""Match the elements of results and truths to a study's named targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxsurvey.core.errors import SurveyError, format_values
from jaxsurvey.core.status import Status
from jaxsurvey.simulation.result_blocks import FIELDS, Block, Label, get_array_module

TARGET_COLUMN = "target"
_SEPARATOR = ": "
_UNNAMED = ""


def _join_path(*path: Label) -> Label:
    return path[0] if len(path) == 1 else _SEPARATOR.join(map(str, path))


def _is_below(name: str, prefix: str) -> bool:
    return not prefix or name == prefix or name.startswith(prefix + _SEPARATOR)


def _list_truth_labels(block: Block) -> list[Label]:
    """Name a truth's elements; those of an unlabelled vector by their positions."""
    if block.labels is not None and (block.size > 1 or not block.path):
        return [_join_path(*block.path, label) for label in block.labels]
    if block.size == 1:
        return [_join_path(*block.path)]
    return [_join_path(*block.path, index) for index in range(block.size)]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Targets:
    """The targets of one dataset. The only target of a study can be unnamed.

    `truth_labels` names the elements of the truth, which an unlabelled result adopts.
    `excluded` lists the names whose truth is None. If `is_positional`, a vector of
    the right length is taken in order, unless its labels name the targets.
    """

    labels: tuple[Label, ...]
    truth_labels: tuple[Label, ...]
    excluded: tuple[str, ...] = ()
    is_positional: bool = False

    @classmethod
    def from_labels(cls, labels: Sequence[Label]) -> Targets:
        return cls(tuple(labels), tuple(labels), is_positional=True)

    @property
    def is_named(self) -> bool:
        return self.labels != (_UNNAMED,)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {str(label): index for index, label in enumerate(self.labels)}

    @cached_property
    def _truth_names(self) -> set[str]:
        return set(map(str, self.truth_labels))

    def is_excluded(self, label: Label) -> bool:
        return any(_is_below(str(label), prefix) for prefix in self.excluded)

    def name_elements(self, source: str, block: Block) -> list[Label]:
        """Name each element of a result, from its own labels or else the truth's."""
        prefix = _join_path(*block.path)
        if block.labels is not None:
            labels = [_join_path(*block.path, label) for label in block.labels]
            # In a mapping, a result with one element is named by its key alone.
            if len(labels) == 1 and block.path:
                known = self._truth_names | self._indices.keys()
                return labels if str(labels[0]) in known else [prefix]
            return labels
        if block.size == 1 and str(prefix) in self._truth_names:
            return [prefix]
        below = [
            each for each in self.truth_labels if _is_below(str(each), str(prefix))
        ]
        if len(below) == block.size:
            return below
        if block.size == 1 or self.is_excluded(prefix):
            return [prefix] * block.size
        expected = "one number is needed"
        if len(below) > 1:
            expected = f"{len(below)} numbers are needed, one for each target"
        raise SurveyError(
            f"{source} gave an array of shape ({block.size},) where {expected}. For "
            "several targets, return a mapping by name, or give a truth of that length."
        )

    def align_result(self, source: str, blocks: Sequence[Block]) -> tuple[Any, Any]:
        """Return a result's fields and status codes, with a column for each target."""
        labels = [each for b in blocks for each in self.name_elements(source, b)]
        positions = np.full(len(self.labels), len(labels))
        if len(labels) == len(self.labels) == 1 and (
            labels == [_UNNAMED] or not self.is_named
        ):
            positions[0] = 0
        elif (
            self.is_positional
            and len(labels) == len(self.labels)
            and not blocks[0].path
            and not self._indices.keys() >= set(map(str, labels))
        ):
            positions = np.arange(len(labels))
        else:
            self._locate_labels(source, labels, positions)
        xp = get_array_module([block[2:] for block in blocks])
        if len(blocks) == 1 and positions.tolist() == list(range(len(labels))):
            return blocks[0].values, blocks[0].status
        values = [*(b.values for b in blocks), np.full((len(FIELDS), 1), np.nan)]
        status = [
            *(b.status for b in blocks),
            np.full(1, Status.NOT_ESTIMATED, np.int8),
        ]
        return xp.concatenate(values, 1)[:, positions], xp.concatenate(status)[
            positions
        ]

    def _locate_labels(
        self, source: str, labels: Sequence[Label], positions: np.ndarray
    ) -> None:
        unknown = []
        for position, label in enumerate(labels):
            if (index := self._indices.get(str(label))) is not None:
                if positions[index] != len(labels):
                    raise SurveyError(f"{source} gave the target {label!r} twice.")
                positions[index] = position
            elif not self.is_excluded(label):
                unknown.append(label)
        if _UNNAMED in unknown:
            raise SurveyError(
                f"{source} gave one number where {len(self.labels)} numbers are "
                f"needed, one for each target: {format_values(self.labels)}. To "
                f"estimate only {self.labels[0]!r}, return a mapping with that key."
            )
        if unknown:
            raise self._build_missing_truth_error(unknown, f"{source} gave")

    def _build_missing_truth_error(
        self, labels: Sequence[Label], subject: str
    ) -> SurveyError:
        known = [label for label in self.truth_labels if label != _UNNAMED]
        contents = format_values(known) if known else "one number"
        return SurveyError(
            f"{subject} the target {format_values(labels)}, for which there is no "
            f"truth: it has {contents}. Add each target to `truth`, with the value "
            "None to leave it out, or return only the targets that have a truth."
        )

    def align_truth(self, blocks: Sequence[Block], *, strict: bool) -> Any:
        """Return each target's truth. An absent one raises if `strict`, or is NaN.

        A number applies to every target below its key, and an unlabelled vector to as
        many targets below its key, in order.
        """
        total_size = sum(block.size for block in blocks)
        positions, start = np.full(len(self.labels), total_size), 0
        for block in blocks:
            names = list(map(str, _list_truth_labels(block)))
            if block.labels is None and not self._indices.keys() >= set(names):
                prefix = str(_join_path(*block.path))
                below = [i for n, i in self._indices.items() if _is_below(n, prefix)]
                if block.size in (1, len(below)):
                    positions[below] = start + np.arange(block.size)
            else:
                if block.labels and block.size == 1 and names[0] not in self._indices:
                    names = [str(_join_path(*block.path, *block.labels))]
                for offset, name in enumerate(names):
                    if name in self._indices:
                        positions[self._indices[name]] = start + offset
            start += block.size
        if strict and (absent := np.flatnonzero(positions == total_size)).size:
            labels = [self.labels[index] for index in absent]
            raise self._build_missing_truth_error(labels, "The estimators give")
        values = [*(block.values for block in blocks), np.array([np.nan])]
        return get_array_module(values).concatenate(values)[positions]


def discover_targets(
    results: Mapping[str, Sequence[Block]], truth: Sequence[Block], *, is_partial: bool
) -> Targets:
    """List the targets of `results`, in the order in which they first appear.

    If `is_partial`, other replicates can have other elements, such as a domain that
    was empty in this one, so every named element of the truth is a target too.
    """
    truth_labels = tuple(each for block in truth for each in _list_truth_labels(block))
    excluded = tuple(str(_join_path(*block.path)) for block in truth if not block.size)
    targets = Targets((), truth_labels, excluded)
    if truth_labels == (_UNNAMED,) and all(
        len(blocks) == 1 and blocks[0].size == 1 and not blocks[0].path
        for blocks in results.values()
    ):
        return Targets.from_labels([_UNNAMED])
    labels = {
        str(label): label
        for source, blocks in results.items()
        for block in blocks
        for label in targets.name_elements(source, block)
        if label != _UNNAMED and not targets.is_excluded(label)
    }
    if is_partial or not labels:
        extra = {
            str(label): label
            for block in truth
            if block.labels is not None
            or (block.size == 1 and block.path)
            or not labels
            for label in _list_truth_labels(block)
            if label != _UNNAMED
            and not (block.size == 1 and _has_variant(labels, block, str(label)))
        }
        is_ordered = [name for name in extra if name in labels] == list(labels)
        labels = extra | labels if is_ordered else labels | extra | labels
    if not labels:
        raise SurveyError("The study has no target: `truth` is empty or all None.")
    return Targets(tuple(labels.values()), truth_labels, excluded)


def _has_variant(labels: Mapping[str, Label], block: Block, name: str) -> bool:
    """Whether a single truth already serves targets that have other names."""
    prefix = str(_join_path(*block.path))
    return (
        bool(prefix)
        and name not in labels
        and any(_is_below(each, prefix) for each in labels)
    )
