"""The one function that decides what to add to a photo and what to take back."""

from collections.abc import Callable
from itertools import filterfalse

from tagloom.connectors.target import TagChange, TagState
from tagloom.metadata.fields import Keyword, KeywordSet, fold_keyword


def compute_change(
    state: TagState,
    selected: KeywordSet,
    rename: Callable[[Keyword], Keyword | None] | None = None,
    *,
    reset: bool = False,
) -> TagChange:
    """Return the change after which tagloom's labels on a photo are those of `selected` that it may write there.

    Args:
        state: The photo's keywords.
        selected: The labels that the photo should have. For `undo` there are none.
        rename: Returns the current name of a label, or None if it was deleted from the vocabulary.
        reset: Whether to write the labels that the user removed again.
    """
    rename = rename or (lambda keyword: keyword)
    if not reset:
        selected -= KeywordSet(state.removed, filter(None, map(rename, state.removed)))
    # Unlike in a `KeywordSet`, `grass` differs from `Plants|grass` here, and from `Grass` if that is a rename.
    spellings = {fold_keyword(keyword): keyword for keyword in selected}

    def is_current(keyword: Keyword) -> bool:
        spelling = spellings.get(fold_keyword(keyword))
        return spelling == keyword or (spelling is not None and rename(keyword) == keyword)

    kept, removed = KeywordSet(filter(is_current, state.written)), KeywordSet(filterfalse(is_current, state.written))
    added = selected - kept - state.user - state.uncertain
    return TagChange(added, removed, kept, reset)
