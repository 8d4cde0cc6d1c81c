"""What `write` and `undo` tell the user."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from tagloom.connectors.target import Outcome
from tagloom.progress import MessageCallback

_MAX_EXAMPLE_COUNT = 3


class RunReport:
    """Prints a line for each edit, note and failure, and counts them for the summary.

    Attributes:
        changed_count: The number of files and assets that have changed.
        failed_names: The photos that could not be processed.
    """

    def __init__(self, print_result: MessageCallback, print_warning: MessageCallback) -> None:
        self._print_result, self._print_warning = print_result, print_warning
        self.changed_count = self._added_count = self._removed_count = 0
        self.failed_names: list[str] = []
        self._edit_counts: Counter[str] = Counter()
        self._error_counts: Counter[str] = Counter()
        self._withheld: dict[str, list[str]] = defaultdict(list)

    def add(self, outcome: Outcome) -> None:
        """Print and count the outcome for one photo. An error that many photos have is printed for the first few."""
        name = outcome.item.name
        for edit in outcome.edits:
            labels = ["+" + "|".join(label) for label in edit.added] + ["-" + "|".join(label) for label in edit.removed]
            self._print_result(f"{edit.name}: {', '.join(labels) or 'no label added or removed'}")
            self._edit_counts[edit.kind] += 1
            self.changed_count += 1
        if outcome.edits:
            self._added_count += len(outcome.added)
            self._removed_count += len(outcome.removed)
        for label in outcome.withheld:
            self._withheld["|".join(label)].append(name)
        for note in outcome.notes:
            self._print_warning(f"{name}: {note}")
        if outcome.error:
            self.failed_names.append(name)
            self._error_counts[outcome.error] += 1
            if self._error_counts[outcome.error] <= _MAX_EXAMPLE_COUNT:
                self._print_warning(f"{name}: {outcome.error}")

    def format_summary(self, *, dry_run: bool = False) -> list[str]:
        """Return the lines that end a run: the errors that were not printed, the counts and the withheld labels."""
        lines = [
            f"{count - _MAX_EXAMPLE_COUNT:,} more photos: {error}"
            for error, count in self._error_counts.items()
            if count > _MAX_EXAMPLE_COUNT
        ]
        sentences = [f"{kind} changed: {count:,}." for kind, count in self._edit_counts.items()] or ["Nothing changed."]
        sentences.append(f"Labels added: {self._added_count:,}, removed: {self._removed_count:,}.")
        if self.failed_names:
            sentences.append(f"Failed: {len(self.failed_names):,}.")
        if dry_run:
            sentences.append("This was a dry run: no photo was changed.")
        lines.append(" ".join(sentences))
        if self._withheld:
            lines.append("Withheld, because you removed them from these photos (--reset-removed writes them again):")
        return lines + [f"  {label}: {_format_examples(names)}" for label, names in sorted(self._withheld.items())]


def _format_examples(names: Sequence[str]) -> str:
    surplus = len(names) - _MAX_EXAMPLE_COUNT
    return ", ".join(names[:_MAX_EXAMPLE_COUNT]) + (f" and {surplus:,} more" if surplus > 0 else "")
