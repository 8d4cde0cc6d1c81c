"""The relations among served labels: the hierarchy, and groups of which at most one label applies."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from tagloom.arrays import BoolArray, FloatArray, IntArray, logit, make_row_slices
from tagloom.labels import LEVEL_SEPARATOR, Label
from tagloom.library.terms import Levels, TermSet, fold_levels

_GROUP_SHARPNESS = 2.0
"""Choosing among a few labels is easier than judging one alone, so differences of their logits count for more."""
_NO_MEMBER_LOGIT = -1.5
"""The logit of the outcome that no member applies. Both constants calibrate UC Merced's training images."""
_MAX_GROUP_SUM = 1 - 1e-5
"""Leaves room for the rounding of scores to six digits."""


class Hierarchy:
    """The descendants of each of `labels` and of each branch, through all parents and across both kinds."""

    def __init__(self, labels: Sequence[Label], terms: TermSet) -> None:
        self._terms = terms
        self._descendants: dict[Levels, list[int]] = defaultdict(list)
        self._spellings: dict[Levels, Levels] = {}
        fold_path = cache(fold_levels)
        for column, label in enumerate(labels):
            for path in terms.list_ancestors(label):
                self._descendants[fold_path(path)].append(column)
                self._spellings.setdefault(fold_path(path), path)
        self._branches_by_leaf: dict[str, list[Levels]] = defaultdict(list)
        for branch in self._descendants:
            self._branches_by_leaf[branch[-1]].append(branch)
        self._columns_by_branch: dict[Levels, list[int]] = defaultdict(list)
        for column, label in enumerate(labels if self._descendants else ()):
            if (found := self._find_branch(label)) is not None:
                self._columns_by_branch[found].append(column)

        parents = [(column, branch) for branch, columns in self._columns_by_branch.items() for column in columns]
        self._parents = np.array([column for column, _ in parents], dtype=np.intp)
        self._children = np.array([child for _, branch in parents for child in self._descendants[branch]], np.intp)
        self._offsets = np.cumsum([0, *(len(self._descendants[branch]) for _, branch in parents)])[:-1]

    def get_descendants(self, label: Label) -> list[int]:
        """Return the columns under `label`, which need not be one of the labels."""
        return self._descendants[branch] if (branch := self._find_branch(label)) else []

    def get_ancestors(self, label: Label) -> list[int]:
        """Return the columns above `label`, which need not be one of the labels."""
        paths = self._terms.list_ancestors(label)
        return [column for path in paths for column in self._columns_by_branch.get(fold_levels(path), ())]

    def find_branch(self, name: str) -> Label | None:
        """Return the branch that has this path or, if only one has, this name."""
        branch = self._find_branch(Label.from_levels("tag", name.split(LEVEL_SEPARATOR)))
        return None if branch is None else Label.from_levels("tag", self._spellings[branch])

    def raise_parents[Values: (FloatArray, BoolArray)](self, values: Values) -> Values:
        """Return a copy of `values` (images, labels) in which each parent has at least its best descendant's."""
        raised = values.copy()
        for rows in make_row_slices(len(values) if len(self._parents) else 0, len(self._children)):
            maxima = np.maximum.reduceat(values[rows].take(self._children, axis=1), self._offsets, axis=1)
            raised[rows, self._parents] = np.maximum(values[rows, self._parents], maxima)
        return raised

    def _find_branch(self, label: Label) -> Levels | None:
        """A flat keyword names the one branch that ends in it, unless it is a term, whose position is explicit."""
        if (levels := fold_levels(label.levels)) in self._descendants:
            return levels
        branches = self._branches_by_leaf.get(levels[0], ()) if len(levels) == 1 else ()
        return branches[0] if len(branches) == 1 and not self._terms.get_term(label.kind, levels) else None


@dataclass(frozen=True)
class LabelGroup:
    """Labels of which at most one applies to an image. None is an ancestor of another."""

    columns: IntArray
    subtrees: Sequence[tuple[int, list[int]]]
    """For each member that has descendants, its index in `columns` and their columns."""
    joint_weight: float | None
    """How far training has seen the members compete, from 0 to 1. `None` leaves their scores as they are."""

    def share_scores(self, scores: FloatArray, confirmed: BoolArray) -> FloatArray:
        """Return the members' `scores` (images, members) with a sum of at most 1, or 1 for each `confirmed` one.

        Scores from names and from a few examples are independent, and are conditioned here on the exclusion. Scores
        that were fitted together already reflect it, and are only capped.
        """
        if self.joint_weight is None:
            return scores
        logits = _GROUP_SHARPNESS * (logit(scores).astype(np.float64) - _NO_MEMBER_LOGIT)
        odds = np.where(scores > 0, np.exp(logits), 0)
        conditional = _MAX_GROUP_SUM * odds / (1 + odds.sum(axis=1, keepdims=True))
        capped = scores / np.maximum(scores.sum(axis=1, keepdims=True) / _MAX_GROUP_SUM, 1)
        shared = self.joint_weight * capped + (1 - self.joint_weight) * conditional
        return np.where(confirmed.any(axis=1, keepdims=True), confirmed, shared).astype(np.float32)
