"""SKOS, as Turtle or RDF/XML. The parser reads only the bytes that it is given, and follows no IRI."""

import io
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, Self, override
from urllib.parse import quote, unquote
from xml.sax import SAXParseException

import rdflib
from rdflib import OWL, RDF, SKOS, BNode, Graph, Namespace, URIRef
from rdflib.plugins.parsers.notation3 import BadSyntax
from rdflib.term import Node

from tagloom.connectors.vocabularies.entries import Entry, VocabularyFile, parse_kind, parse_threshold
from tagloom.errors import SourceError
from tagloom.labels import LEVEL_SEPARATOR, fold_text
from tagloom.library import Term, TermFields, TermSet
from tagloom.library.terms import Levels

type SkosSyntax = Literal["turtle", "xml"]

_SKOS_XL = Namespace("http://www.w3.org/2008/05/skos-xl#")
_TAGLOOM = Namespace("urn:tagloom:property:")
_ID_PREFIX, _LABEL_PREFIX, _BRANCH_PREFIX = "urn:tagloom:id:", "urn:tagloom:label:", "urn:tagloom:branch:"
_BASE_IRI = "file:///"
"""The base of relative IRIs. rdflib's default is the working directory."""
_XL_LABELS: dict[Node, Node] = {_SKOS_XL[name]: SKOS[name] for name in ("prefLabel", "altLabel", "hiddenLabel")}
_KEPT_PREDICATES = frozenset(
    {RDF.type, OWL.deprecated, SKOS.broader, SKOS.definition, SKOS.scopeNote, _SKOS_XL.literalForm}
    | {*_XL_LABELS, *_XL_LABELS.values(), *(_TAGLOOM[name] for name in ("group", "kind", "threshold", "parent"))}
)
_OTHER_TYPES = frozenset({SKOS.ConceptScheme, SKOS.Collection, SKOS.OrderedCollection, OWL.Ontology})
_ABSOLUTE_IRI = re.compile(r"""(?:[a-z][a-z0-9+.-]*://|urn:)[^\0- <>"{}|\\^`]+""", re.IGNORECASE)
_INVALID_XML_CHARACTERS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_MAX_NAMES_IN_WARNING = 5

logging.getLogger("rdflib.term").setLevel(logging.ERROR)  # It logs a traceback for each malformed date in a file.


class _StatementCollector(Graph):
    """Keeps only the statements that a vocabulary needs, in the order of the file, and builds no index."""

    def __init__(self) -> None:
        super().__init__()
        self.properties: dict[Node, dict[Node, list[Any]]] = defaultdict(partial(defaultdict, list))

    @override
    def add(self, triple: tuple[Node, Node, Node]) -> Self:
        subject, predicate, value = triple
        if predicate == SKOS.narrower:
            self.properties[value][SKOS.broader].append(subject)
        elif predicate in _KEPT_PREDICATES:
            self.properties[subject][predicate].append(value)
        return self


def read_skos(source: str | bytes, syntax: SkosSyntax, language: str | None) -> VocabularyFile:
    """Return one entry for each concept, named in `language`. Its other labels, in any language, are its synonyms.

    The default language is English if the file has it for most concepts, and else the most frequent one.
    """
    text = source if isinstance(source, str) else source.decode(errors="replace")
    file = VocabularyFile(locate=lambda entry: _locate_concept(text, entry))
    concepts = _select_concepts(_parse_statements(source, syntax), file.warnings)
    language = _choose_language(concepts.values(), language)
    entries, translations = {}, {}
    for node, properties in concepts.items():
        entries[node] = entry = Entry("" if isinstance(node, BNode) else str(node), ("",))
        try:
            translations[entry] = _fill_entry(entry, properties, language)
        except SourceError as error:
            raise SourceError(f"{file.locate(entry)}: {error}") from error
    for node, entry in entries.items():
        # Files list parents in any order, so the one that gives the path is chosen by its IRI.
        parents = [*concepts[node][_TAGLOOM.parent], *sorted(concepts[node][SKOS.broader], key=str)]
        entry.broader = [entries[parent] for parent in parents if parent in entries]
    missing = {str(x) for properties in concepts.values() for x in properties[SKOS.broader] if x not in entries}
    _warn(file.warnings, "broader concepts are not defined in the file, and are ignored", sorted(missing))
    file.entries = list(entries.values())
    _add_translations(translations, file.warnings)
    return file


def format_skos(terms: TermSet, syntax: SkosSyntax) -> str:
    """Return a SKOS document. Groups, kinds and thresholds are properties in tagloom's own namespace."""
    graph = Graph()
    graph.bind("tagloom", _TAGLOOM)

    def add_concept(node: URIRef, levels: Levels, parents: Iterable[URIRef]) -> None:
        graph.add((node, RDF.type, SKOS.Concept))
        graph.add((node, SKOS.prefLabel, _create_literal(levels[-1])))
        for parent in parents:
            graph.add((node, SKOS.broader, parent))

    def add_parent(term: Term, levels: Levels) -> URIRef:
        if parent := terms.get_term(term.label.kind, levels):
            return _get_iri(parent)
        node = URIRef(_BRANCH_PREFIX + quote(LEVEL_SEPARATOR.join(levels), safe=""))
        add_concept(node, levels, [add_parent(term, levels[:-1])] if levels[:-1] else [])
        return node

    for term in terms:
        node, parents = _get_iri(term), [add_parent(term, path) for path in term.parents]
        add_concept(node, term.label.levels, parents)
        if len(parents) > 1:
            graph.add((node, _TAGLOOM.parent, parents[0]))
        values = [(SKOS.altLabel, synonym) for synonym in term.synonyms]
        values += [(SKOS.definition, term.description or ""), (_TAGLOOM.group, term.group or "")]
        values += [(_TAGLOOM.kind, term.label.kind), (_TAGLOOM.threshold, str(term.threshold).removeprefix("None"))]
        for predicate, value in values:
            if value:
                graph.add((node, predicate, _create_literal(value)))
    return graph.serialize(format=syntax)


def _parse_statements(source: str | bytes, syntax: SkosSyntax) -> dict[Node, dict[Node, list[Any]]]:
    collector = _StatementCollector()
    try:
        # As a stream, bytes reach the XML parser undecoded, so that it follows their declared encoding.
        stream = io.BytesIO(source) if isinstance(source, bytes) else None
        collector.parse(stream, data=None if stream else source, format=syntax, publicID=_BASE_IRI)
    except BadSyntax as error:
        raise SourceError(f"line {error.lines + 1} is not valid Turtle: {error._why}") from error
    except SAXParseException as error:
        raise SourceError(f"line {error.getLineNumber()} is not valid XML: {error.getMessage()}") from error
    except Exception as error:  # rdflib's parsers also raise IndexError, AssertionError and plain Exception.
        name = "Turtle" if syntax == "turtle" else "RDF/XML"
        raise SourceError(f"it is truncated, or is not valid {name}: {str(error)[:200]}") from error
    return collector.properties


def _select_concepts(
    statements: dict[Node, dict[Node, list[Any]]], warnings: list[str]
) -> dict[Node, dict[Node, list[Any]]]:
    concepts, deprecated, unnamed = {}, [], []
    for node, properties in statements.items():
        for predicate, plain_predicate in _XL_LABELS.items():
            labels = (statements[label] for label in properties.get(predicate, ()) if label in statements)
            properties[plain_predicate] += [text for label in labels for text in label[_SKOS_XL.literalForm]]
        if any(str(flag) in {"true", "1"} for flag in properties[OWL.deprecated]):
            deprecated.append(str(node))
        elif properties[SKOS.prefLabel] and _OTHER_TYPES.isdisjoint(properties[RDF.type]):
            concepts[node] = properties
        elif SKOS.Concept in properties[RDF.type]:
            unnamed.append(str(node))
    if not concepts:
        raise SourceError("it has no concept with a skos:prefLabel")
    _warn(warnings, "concepts are deprecated, and are left out", deprecated)
    _warn(warnings, "concepts have no skos:prefLabel, and are left out", unnamed)
    return concepts


def _get_language(text: Any) -> str:
    """Return the primary subtag: `en` for `en-GB`, and an empty string for a text without a language."""
    return str(getattr(text, "language", None) or "").lower().partition("-")[0]


def _choose_language(concepts: Iterable[dict[Node, list[Any]]], requested: str | None) -> str:
    counts = Counter(_get_language(text) for properties in concepts for text in properties[SKOS.prefLabel])
    if requested is None:
        most_frequent = max(sorted(counts), key=counts.__getitem__)
        return "en" if 2 * counts["en"] >= counts[most_frequent] else most_frequent
    if (language := requested.lower().partition("-")[0]) not in counts and set(counts) != {""}:
        raise SourceError(
            f"no label is in the language {requested[:40]!r}. It has {', '.join(sorted(counts)).lstrip(', ')}"
        )
    return language


def _fill_entry(entry: Entry, properties: dict[Node, list[Any]], language: str) -> list[str]:
    """Set the name and the fields of `entry`, and return its labels in other languages."""

    def sort_texts(*predicates: Node) -> list[Any]:
        def rank(text: Any) -> tuple[int, str, str]:
            return [language, "", "en", tag := _get_language(text)].index(tag), tag, str(text)

        texts = ([x for x in properties[name] if isinstance(x, rdflib.Literal) and x.strip()] for name in predicates)
        return [text for group in texts for text in sorted(group, key=rank)]

    def format_name(text: Any) -> str:
        return str(text).replace(LEVEL_SEPARATOR, "/")

    if not (names := sort_texts(SKOS.prefLabel)):
        raise SourceError("the skos:prefLabel is blank, or is not text")
    others = [*names[1:], *sort_texts(SKOS.altLabel, SKOS.hiddenLabel)]
    entry.levels, entry.is_term = (format_name(names[0]),), not entry.location.startswith(_BRANCH_PREFIX)
    entry.fields = fields = TermFields(
        id=_get_id(entry.location),
        synonyms=[format_name(text) for text in others if _get_language(text) in {language, ""}],
        description=next(map(str, sort_texts(SKOS.definition, SKOS.scopeNote)), None),
    )
    if kinds := properties[_TAGLOOM.kind]:  # tagloom wrote the file, so an absent property is an empty one.
        fields |= {"kind": parse_kind(str(kinds[0])), "group": None, "threshold": None}
    for group in properties[_TAGLOOM.group]:
        fields["group"] = str(group)
    for threshold in properties[_TAGLOOM.threshold]:
        fields["threshold"] = parse_threshold(str(threshold))
    return [format_name(text) for text in others if _get_language(text) not in {language, ""}]


def _add_translations(translations: dict[Entry, list[str]], warnings: list[str]) -> None:
    """Add labels in other languages as synonyms. One word often translates two concepts, and then names neither."""
    owner_counts = Counter(
        name
        for entry, names in translations.items()
        for name in set(map(fold_text, [*entry.levels, *entry.fields["synonyms"], *names]))
    )
    shared = set()
    for entry, names in translations.items():
        shared |= {name for name in names if owner_counts[fold_text(name)] > 1}
        entry.fields["synonyms"] = [*entry.fields["synonyms"], *(name for name in names if name not in shared)]
    _warn(warnings, "labels in other languages name several concepts, and are left out", sorted(shared))


def _warn(warnings: list[str], problem: str, names: list[str]) -> None:
    if names:
        warnings.append(f"{len(names):,} {problem}: {', '.join(name[:200] for name in names[:_MAX_NAMES_IN_WARNING])}")


def _get_id(iri: str) -> str | None:
    if not iri or iri.startswith((_LABEL_PREFIX, _BRANCH_PREFIX)):
        return None
    return unquote(iri.removeprefix(_ID_PREFIX)) if iri.startswith(_ID_PREFIX) else iri.removeprefix(_BASE_IRI)


def _get_iri(term: Term) -> URIRef:
    if term.id is None:
        return URIRef(f"{_LABEL_PREFIX}{term.label.kind}:{quote(term.label.full_name, safe='')}")
    is_iri = _ABSOLUTE_IRI.fullmatch(term.id) and _get_id(term.id) == term.id
    return URIRef(term.id if is_iri else _ID_PREFIX + quote(term.id, safe=""))


def _create_literal(text: str) -> rdflib.Literal:
    return rdflib.Literal(_INVALID_XML_CHARACTERS.sub("\ufffd", text))


def _locate_concept(text: str, entry: Entry) -> str:
    """rdflib keeps no positions, so this finds the line at which the IRI is a subject, or else the name."""
    local_name = re.escape(re.split(r"[#/:]", entry.location.rstrip("/"))[-1])
    patterns = [
        rf"""(?:about|ID)=["'](?:[^"']*[#/:;])?{local_name}/?["']""",
        rf"^[ \t]*(?:<(?:[^>\n]*[#/:])?{local_name}/?>|[\w.-]*:{local_name})(?=\s+[\w<])",
        rf"""[">']{re.escape(entry.levels[-1])}["<']""",
    ]
    match = next(filter(None, (re.search(pattern, text, re.MULTILINE) for pattern in patterns)), None)
    line = [f"line {text.count('\n', 0, match.start()) + 1}"] if match else []
    return ", ".join([*line, f"<{entry.location}>"] if entry.location else line) or "a blank node"
