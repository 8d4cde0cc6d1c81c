"""Reading and writing vocabulary files."""

import socket

import pytest

from tagloom.connectors.vocabularies import formats
from tagloom.curation.vocabulary import export_vocabulary, plan_import
from tagloom.errors import TooLargeError, UsageError
from tagloom.labels import parse_label
from tagloom.library import Term

TABLE = """label,id,synonyms,description,group,kind,threshold
Transport,t,,,,,
Transport|harbor,t1,marina; port,"boats, moored",land use,concept,0.7
"""
TABLE_TERMS = [
    Term(parse_label("Transport"), "t"),
    Term(parse_label("Transport|harbor", "concept"), "t1", ("marina", "port"), "boats, moored", "land use", 0.7),
]
PREFIXES = "@prefix skos: <http://www.w3.org/2004/02/skos/core#> .\n@prefix : <http://example.org/> .\n"
TURTLE = f"""{PREFIXES}
:scheme a skos:ConceptScheme ; skos:prefLabel "Scheme"@en .
:animal a skos:Concept ; skos:prefLabel "animal"@en, "Tier"@de ; skos:narrower :dog .
:pet a skos:Concept ; skos:prefLabel "pet"@en-GB, "Haustier"@de ; skos:altLabel "Tier"@de .
:dog a skos:Concept ; skos:prefLabel "Hund"@de, "dog"@en ; skos:altLabel "hound"@en ; skos:broader :pet ;
    skos:definition "bellt"@de, "barks"@en .
:old a skos:Concept ; skos:prefLabel "old"@en ; <http://www.w3.org/2002/07/owl#deprecated> true .
"""
XML = """<?xml version="1.0" encoding="ISO-8859-1"?>
<!DOCTYPE rdf:RDF [<!ENTITY base "http://example.org/">{declarations}]>
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:skos="http://www.w3.org/2004/02/skos/core#"
    xmlns:owl="http://www.w3.org/2002/07/owl#">
  <skos:Concept rdf:about="&base;1"><skos:prefLabel>café{reference}</skos:prefLabel></skos:Concept>{elements}
</rdf:RDF>
"""


@pytest.fixture
def read_plan(repository):
    def read(content, **options):
        data = content if isinstance(content, bytes) else content.encode()
        return plan_import(repository.library, None, data, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "Our terms\n\n" + TABLE.replace("label,id", " Label ,ID") + ",,,,,,\n",
        TABLE.replace("marina; port", "marina|port").replace("0.7", "70%").replace("t,,,,,", "t,NA,NA,NA,NA,NA"),
        TABLE.replace("Transport|", "Transport > ").replace("concept", "Concepts"),
        "Term;Code;Parent;Synonyms;Definition;Group;Threshold\n"
        "Transport;t\nharbor;t1;t;marina, port;boats, moored;land use;0,7\n",
    ],
)
def test_a_table_as_people_save_it_gives_the_same_terms(read_plan, content):
    assert read_plan(content).terms == TABLE_TERMS


@pytest.mark.parametrize("indent", ["\t", "  "])
def test_a_lightroom_list_gives_paths_and_synonyms(read_plan, indent):
    text = "[Places]\n\tNew York\n\t\t{NY}\n\t\tNew York\n\t\t\t{NYC}\n\t\t{Empire State}\n\nLabel\n\tParis, Texas\n"
    assert read_plan(text.replace("\t", indent)).terms == [
        Term(parse_label("Places|New York"), synonyms=("NY", "Empire State")),
        Term(parse_label("Places|New York|New York"), synonyms=("NYC",)),
        Term(parse_label("Label")),
        Term(parse_label("Label|Paris, Texas")),
    ]


def test_skos_has_several_parents_and_languages(read_plan):
    plan = read_plan(TURTLE)
    dog = Term(parse_label("animal|dog"), "http://example.org/dog", ("hound", "Hund"), "barks", None, None, (("pet",),))
    assert [term.label.full_name for term in plan.terms] == ["animal", "animal|dog", "pet"]
    assert dog in plan.terms
    assert "deprecated" in plan.warnings[0]
    assert plan.warnings[1].endswith("left out: Tier")

    german = read_plan(TURTLE.replace('; skos:altLabel "Tier"@de', ""), language="de").terms[1]
    assert (german.label.full_name, german.description, german.id) == ("Tier|Hund", "bellt", dog.id)
    with pytest.raises(UsageError, match="It has de, en"):
        read_plan(TURTLE, language="fr")


def test_the_skos_parser_fetches_nothing(read_plan, tmp_path):
    (private_file := tmp_path / "private.txt").write_text("private")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        declarations = (
            f'<!ENTITY remote SYSTEM "{url}/entity"><!ENTITY local SYSTEM "{private_file.as_uri()}">'
            f'<!ENTITY % schema SYSTEM "{url}/schema">%schema;'
        )
        elements = f'<owl:Ontology rdf:about=""><owl:imports rdf:resource="{url}/more"/></owl:Ontology>'
        document = XML.format(declarations=declarations, reference="&remote;&local;", elements=elements)
        assert read_plan(document.encode("latin-1")).terms == [Term(parse_label("café"), "http://example.org/1")]
        read_plan(f'{PREFIXES}:a skos:prefLabel "a" ; skos:broader <{url}/parent> .')
        read_plan(f"{url}/vocabulary.ttl")
        with pytest.raises(UsageError, match="JSON-LD"):
            read_plan(f'{{"@context": "{url}/context"}}')
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label,id\na,1\nb,1\n", r"id '1' is repeated: 'a' \(row 2\) and 'b' \(row 3\)"),
        ("label\na\nA\n", r"label is repeated.*row 2.*row 3"),
        ("label,synonyms\na,x\nb,X\n", r"synonym 'X' names two terms.*row 2.*row 3"),
        ("label,synonyms\na,b\nb,\n", r"synonym 'b' names two terms.*row 3.*row 2"),
        ("label\na|b\nb|a\n", r"cycle.*row [23].*row [23]"),
        ("label\na|b|a\n", r"cycle.*row 2"),
        ("label,broader\na,b\nb,a\n", r"cycle.*row 2.*row 3"),
        ("label,broader\na,a|b\na|b,\n", r"cycle.*row 2.*row 3"),
        ("label,broader\na,z\n", "row 2: the parent 'z'"),
        ("label,group\na,g\na|b,g\n", r"group 'g'.*row 2.*ancestor.*row 3"),
        ("label,threshold\na,95\n", "row 2: The threshold must be between 0 and 1"),
        ("label,threshold\na,nan.\n", "row 2: the threshold"),
        ("label,kind\na,noun\n", "row 2: the kind 'noun'"),
        ("label,id\n,1\n", "row 2: the label is empty"),
        ("label,id,id\na,1,2\n", "two columns named id"),
        ("Begriff;Nummer\nHund;1\n", "no row names a column label"),
        ("a\n\t{x}\nb\n\t{x}\n", r"names two terms.*line 1.*line 3"),
        ("{x}\n", "line 1: a synonym"),
        ("label\n", "no term"),
        ("", "empty"),
        ("label\ncafé\n".encode("cp1252"), "line 2 is not UTF-8"),
        (
            f'{PREFIXES}:a skos:prefLabel "a"; skos:broader :b .\n:b skos:prefLabel "b"; skos:broader :a .',
            "cycle.*line 4",
        ),
        (f'{PREFIXES}:a skos:prefLabel "a" .\n:b skos:prefLabel "b"; skos:altLabel "a" .', "line 3.*line 4"),
        (f'{PREFIXES}\n:a oops:prefLabel "a" .', "line 4 is not valid Turtle"),
        (f"{PREFIXES}:a skos:prefLabel", "Turtle"),
        (XML[:-30].format(declarations="", reference="", elements=""), "line 5 is not valid XML"),
        ("<html><body>Not found</body></html>", "no concept|RDF/XML"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(read_plan, content, message):
    with pytest.raises(UsageError, match=message):
        read_plan(content)


def test_limits_and_ignored_columns_are_named(read_plan, monkeypatch):
    assert read_plan("label,notes\na,x\n").warnings[0] == "The column 'notes' is ignored."
    assert read_plan("label\ncafé\n".encode("utf-16"), encoding="utf-16").terms == [Term(parse_label("café"))]
    monkeypatch.setattr(formats, "MAX_TERMS", 2)
    with pytest.raises(TooLargeError, match="3 terms; the limit is 2"):
        read_plan("a\nb\nc\n")


@pytest.mark.parametrize("file_format", ["csv", "turtle", "rdf-xml", "lightroom"])
def test_an_export_reads_back(repository, read_plan, file_format):
    terms = [
        Term(parse_label("Branch|=1+1"), "NA", ("Paris, France", "=x"), '"quoted" <b>', "-g", 0.0),
        Term(parse_label("pet", "concept"), "http://example.org/a#b", ("NULL",)),
        Term(parse_label("Zoo|Été|犬"), "a b/c", other_parents=(("pet",), ("Branch",))),
        Term(parse_label("None"), synonyms=("nil",)),
    ]
    repository.library.import_terms(terms)
    text = export_vocabulary(repository, file_format)
    repository.library.import_terms([])
    if file_format == "lightroom":
        terms = [Term(parse_label(term.label.full_name), synonyms=term.synonyms) for term in terms]

    def describe(term):
        fields = term.id, term.description, term.group, term.threshold
        return term.label, fields, frozenset(term.synonyms), frozenset(term.other_parents)

    assert set(map(describe, read_plan(text).terms)) == set(map(describe, terms))
