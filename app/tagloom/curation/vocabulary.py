"""Importing and exporting a controlled vocabulary. The command line, HTTP and Python share these functions."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from tagloom.annotation.texts import encode_phrases, find_unencoded_phrases
from tagloom.connectors.vocabularies.entries import Entry
from tagloom.connectors.vocabularies.formats import VocabularyFormat, format_vocabulary, parse_vocabulary
from tagloom.cpus import get_cpu_count
from tagloom.curation.schemas import EditSummary, VocabularyImport
from tagloom.encoders import EncoderSpec
from tagloom.errors import SourceError, UsageError
from tagloom.labels import Label, LabelKind, fold_text
from tagloom.library import Library, Term, TermSet
from tagloom.library.term_edits import validate_terms
from tagloom.library.terms import update_term
from tagloom.limits import MAX_VOCABULARY_BYTES
from tagloom.progress import ProgressCallback, ignore_progress
from tagloom.repository import ModelRepository


@dataclass(frozen=True)
class ImportPlan:
    """A validated edition. Nothing is stored until `apply_import`."""

    terms: list[Term]
    is_closed: bool
    encoder: EncoderSpec | None
    phrases: list[str]
    """The texts of the terms that `encoder` has still to encode, which is the slow part."""
    warnings: list[str]


def import_vocabulary(
    repository: ModelRepository,
    source: str | PathLike[str] | bytes,
    *,
    closed: bool | None = None,
    language: str | None = None,
    encoding: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> VocabularyImport:
    """Replace the vocabulary's terms with those of a file, as one edit. It applies without training.

    Args:
        repository: The model directory.
        source: A path or the content of SKOS (Turtle or RDF/XML), a Lightroom keyword list or a table.
        closed: Whether only these terms are predicted, and accepted from users. By default, as before.
        language: For SKOS, the language that gives the names.
        encoding: That of a text file, if it is not UTF-8.
        progress: Receives the progress of encoding the terms' texts.

    Raises:
        UsageError: The file is malformed or contradicts itself. Nothing has changed.
        TooLargeError: The file exceeds a limit.
    """
    if not isinstance(source, bytes):
        try:
            with Path(source).open("rb") as stream:
                source = stream.read(MAX_VOCABULARY_BYTES + 1)
        except OSError as error:
            raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from error
    encoder = repository.load_model().encoder
    plan = plan_import(repository.library, encoder, source, closed=closed, language=language, encoding=encoding)
    return apply_import(repository.library, plan, progress, get_cpu_count())


def plan_import(
    library: Library,
    encoder: EncoderSpec | None,
    data: bytes,
    *,
    closed: bool | None = None,
    language: str | None = None,
    encoding: str | None = None,
) -> ImportPlan:
    """Parse and validate `data` for the model's `encoder`. The other arguments are those of `import_vocabulary`."""
    try:
        file = parse_vocabulary(data, encoding=encoding, language=language)
    except SourceError as error:
        raise UsageError(f"The vocabulary cannot be imported: {error}.") from error
    previous = library.get_terms()
    previous_by_id = {term.id: term for term in previous if term.id}
    # `get_labels` lists concepts first, and a name that exists as a concept is that concept.
    kinds = {fold_text(label.leaf): label.kind for label in reversed(library.get_labels())}
    terms = [_create_term(entry, previous, previous_by_id, kinds) for entry in file.entries]
    entries = dict(zip(map(id, terms), file.entries, strict=True))
    validate_terms(terms, lambda term: file.describe(entries[id(term)]))
    if encoder is None:
        file.warnings.append("The model has no encoder, so a term scores 0 until it is trained on examples.")
    phrases = [] if encoder is None else find_unencoded_phrases(library, encoder, terms)
    return ImportPlan(terms, previous.is_closed if closed is None else closed, encoder, phrases, file.warnings)


def apply_import(
    library: Library, plan: ImportPlan, progress: ProgressCallback = ignore_progress, thread_count: int = 1
) -> VocabularyImport:
    """Encode the texts of `plan` on `thread_count` cores, then store it. An interrupted call changes no term."""
    if plan.encoder is not None:
        encode_phrases(library, plan.encoder, plan.phrases, progress, thread_count)
    edit = EditSummary.from_edit(library.import_terms(plan.terms, is_closed=plan.is_closed))
    count = len(plan.phrases)
    return VocabularyImport(state="done", completed=count, total=count, warnings=plan.warnings, edit=edit)


def export_vocabulary(repository: ModelRepository, file_format: VocabularyFormat = "csv") -> str:
    """Return the terms as a file's text. An open vocabulary also has the other labels that images have."""
    if not repository.has_library:
        return format_vocabulary(TermSet(), file_format)
    terms = repository.library.get_terms()
    others = [] if terms.is_closed else repository.library.get_other_labels()
    return format_vocabulary(
        TermSet([*terms, *(Term(Label.from_levels(x.kind, x.levels)) for x in others)]), file_format
    )


def _create_term(entry: Entry, previous: TermSet, previous_by_id: dict[str, Term], kinds: dict[str, LabelKind]) -> Term:
    """What the file does not state comes from the previous edition. A new term takes the kind that its name has."""
    old = previous_by_id.get(entry.fields.get("id") or "") or previous.get_term(
        entry.fields.get("kind", "tag"), entry.levels
    )
    if old is None:
        names = map(fold_text, (entry.levels[-1], *entry.fields.get("synonyms", ())))
        kind = next(filter(None, map(kinds.get, names)), "concept" if entry.fields.get("group") else "tag")
        old = Term(Label(kind, ""))
    label = Label.from_levels(old.label.kind, entry.levels)
    return update_term(replace(old, label=label, other_parents=entry.other_parents), entry.fields)
