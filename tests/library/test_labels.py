import pytest

from tagloom.errors import UsageError
from tagloom.labels import Label, parse_label, validate_label_names


def test_bar_separates_levels():
    assert parse_label(" Tiere | |Fuchs ") == Label("tag", "Fuchs", ("Tiere", "Fuchs"))
    assert parse_label("day", "concept") == Label("concept", "day")


@pytest.mark.parametrize(
    ("text", "cause"), [(" | ", "blank"), ("a" * 200 + "|" + "b" * 200, "401"), ("a\0", "NUL"), ("\udce9", "surrogate")]
)
def test_invalid_label_error_names_the_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_label(text)


def test_names_are_normalized_deduplicated_and_limited():
    assert validate_label_names(["a  b", "a b", " ", "c"]) == ("a b", "c")
    assert validate_label_names("single") == ("single",)
    with pytest.raises(UsageError, match="limit is 2"):
        validate_label_names(["a", "b", "c"], max_count=2)
