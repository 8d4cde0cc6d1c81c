"""What a version's stored held-out predictions say about it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tagloom.arrays import BoolArray, IntArray
from tagloom.labels import LABEL_KINDS, LabelKind
from tagloom.model import HeldOutPredictions, LabelCard, Model
from tagloom_training.metrics import compute_average_precisions

_MIN_EXAMPLES = 10
_GOOD_AVERAGE_PRECISION, _POOR_AVERAGE_PRECISION = 0.5, 0.2
_MAX_LISTED_LABELS = 12
_MIN_REGRESSION = 0.05
_MIN_SHARED_IMAGES = 20


def iter_held_out_kinds(
    held_out: HeldOutPredictions, cards: Sequence[LabelCard]
) -> Iterator[tuple[LabelKind, BoolArray, IntArray]]:
    """Yield each kind that has a held-out positive, with its rows and its columns."""
    for kind in LABEL_KINDS:
        columns = np.flatnonzero([card.kind == kind for card in cards[: held_out.present.shape[1]]])
        if kind in held_out.listed and held_out.present[held_out.listed[kind]][:, columns].nnz:
            yield kind, held_out.listed[kind], columns


def format_held_out_summary(model: Model) -> str:
    """Return a few lines for the end of a training run."""
    cards = [card for card in model.labels if card.learned]
    if not cards:
        return "No image has a label yet, so the model answers with the starter's."
    lines = []
    for kind, by_method in model.manifest.held_out.items():
        if (image_count := by_method["blend"].images) < _MIN_SHARED_IMAGES:
            lines.append(f"Only {image_count} images have {kind}s, which is too few to measure accuracy on.")
        else:
            means = ", ".join(f"{method} {metrics.mean_average_precision:.3f}" for method, metrics in by_method.items())
            lines.append(f"Held-out mAP of the {kind}s, on {image_count:,} images: {means}")
    visual = sorted((card for card in cards if not card.event_bound), key=lambda card: card.count)
    groups = {
        "These apply only within their events, or near their coordinates": [card for card in cards if card.event_bound],
        "These need more examples": [
            card
            for card in visual
            if card.count < 3
            or (card.count < _MIN_EXAMPLES and (card.average_precision or 0) < _GOOD_AVERAGE_PRECISION)
        ],
        "These are hard to tell from the pictures": [
            card
            for card in reversed(visual)
            if card.count >= _MIN_EXAMPLES and (card.average_precision or 1) < _POOR_AVERAGE_PRECISION
        ],
    }
    return "\n".join([*lines, *(f"{title}: {_format_cards(group)}" for title, group in groups.items() if group)])


def detect_regression(
    new: Model, old: Model, resolve_identities: Callable[[list[str]], list[str]] = list
) -> str | None:
    """Return why `new` should not replace `old`, judged on the images and labels that both held out; else `None`.

    The labels may have changed between the two. So each version is measured against both sets of labels and keeps
    its better figure: corrections do not count against `new`, and noise does.

    Args:
        resolve_identities: Maps the file hashes of a format-1 version to photo identities.
    """
    after, before = new.load_held_out(), old.load_held_out()
    if after is None or before is None or not _is_validated_alike(new, old):
        return None
    _, new_rows, old_rows = np.intersect1d(after.hashes, resolve_identities(before.hashes), return_indices=True)
    losses = []
    for kind, annotated, columns in iter_held_out_kinds(after, new.labels):
        pairs = [(column, old.get_column(kind, new.labels[column].name)) for column in columns]
        shared = np.array([pair for pair in pairs if pair[1] is not None and pair[1] < before.present.shape[1]])
        if (
            not len(shared)
            or (is_shared := annotated[new_rows] & before.listed[kind][old_rows]).sum() < _MIN_SHARED_IMAGES
        ):
            continue
        sides = [(after, new_rows[is_shared], shared[:, 0]), (before, old_rows[is_shared], shared[:, 1])]
        truths = [held_out.present[rows][:, labels] for held_out, rows, labels in sides]
        new_best, old_best = (
            np.fmax(
                *(compute_average_precisions(held_out.get_scores("blend", rows, labels), truth) for truth in truths)
            )
            for held_out, rows, labels in sides
        )
        losses += [loss for loss in old_best - new_best if np.isfinite(loss)]
    if not losses or np.mean(losses) <= max(_MIN_REGRESSION, 2 * float(np.std(losses)) / len(losses) ** 0.5):
        return None
    return (
        f"its mean average precision is {np.mean(losses):.3f} lower than that of {old.version}, "
        f"on the held-out images and the {len(losses)} labels that both have"
    )


def _is_validated_alike(new: Model, old: Model) -> bool:
    """Held-out figures across events are lower than within them, for the same model, so they do not compare."""
    new_flag, old_flag = (model.manifest.hyperparameters.get("across_events", False) for model in (new, old))
    return new_flag == old_flag


def _format_cards(cards: Sequence[LabelCard]) -> str:
    suffix = f", and {len(cards) - _MAX_LISTED_LABELS} more" if len(cards) > _MAX_LISTED_LABELS else ""
    return ", ".join(f"{card.name} ({card.count})" for card in cards[:_MAX_LISTED_LABELS]) + suffix
