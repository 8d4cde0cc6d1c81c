import pytest

from tagloom.errors import UsageError
from tagloom.search import SearchFilter, SearchQuery
from tagloom.search.wording import LabelMatcher, TextQuery, parse_text_query
from tagloom_training.demo import draw_picture

UNLIMITED = 10**6
NAMES = ["José", "rose", "rosé", "小明", "海边", "New York", "York", "C++", "C", "Łódź", "がき", "민수", "दिल", "-5"]


def find_ids(finder, **query):
    return set(finder.search_ids(SearchQuery(**query)).ids)


@pytest.mark.parametrize(
    ("text", "description", "exclusions"),
    [
        ("beach -people", "beach", ["people"]),
        ('-dog beach, -"red car"', "beach", ["dog", "red car"]),
        ("a beach without people or a dog, at night", "a beach , at night", ["people", "dog"]),
        ("beach With No people", "beach", ["people"]),
        ("t-shirt at -5 - a no parking sign -", "t-shirt at -5 - a no parking sign -", []),
        ("without", "without", []),
    ],
)
def test_exclusions_are_separated(text, description, exclusions):
    assert parse_text_query(text) == TextQuery(description, tuple(exclusions))


@pytest.mark.parametrize(
    ("text", "names", "coverage"),
    [
        ("JOSE", [("josé",)], 1),
        ("Jose's rose!", [("josé",), ("rose",)], 2 / 3),
        ("rosè", [("rose", "rosé")], 1),
        ("小明在海边", [("小明",), ("海边",)], 0.8),
        ("José和小明", [("josé",), ("小明",)], 0.75),
        ("민수가", [("민수",)], 2 / 3),
        ("new-york lodz", [("new york",), ("łódź",)], 1),
        ("c++", [("c++",)], 1),
        ("かき", [], 0),
        ("दाल", [], 0),
        ("?!", [], 0),
    ],
)
def test_names_are_found_in_any_spelling(text, names, coverage):
    assert LabelMatcher(NAMES).find_names(text) == (names, coverage)


def test_an_exclusion_omits_given_and_predicted_labels(finder, repository, add_image):
    picture = next(picture for picture, tags, _ in map(draw_picture, range(900, 999)) if tags == ["sea", "balloon"])
    add_image("predicted", picture, ["sea"])
    balloons = find_ids(finder, tag="balloon")
    assert "predicted" in balloons
    expected = find_ids(finder, text="sea") - balloons
    assert find_ids(finder, text="sea -balloon") == find_ids(finder, text="sea without a balloon") == expected != set()
    assert find_ids(finder, text="-balloon") == set(finder.list_ids().ids) - balloons

    repository.library.add_feedback("predicted", ["-sea", "José"], ["balloon"])
    assert find_ids(finder, text="sea -balloon") == expected | {"predicted"}
    assert find_ids(finder, text="-sea") == find_ids(finder, text="jose") == {"predicted"}
    with pytest.raises(UsageError, match="unicorn"):
        find_ids(finder, text="sea -unicorn")


def test_a_tag_and_a_concept_of_one_name_are_searched_separately(finder, repository):
    nights = set(finder.list_ids(SearchFilter(with_tags=["night"])).ids)
    other_id = min(set(finder.list_ids().ids) - nights)
    repository.library.apply_feedback([other_id], accept=["night"], kind="tag")
    assert find_ids(finder, tag="night", kind="tag") == {other_id}
    assert nights <= find_ids(finder, tag="night", kind="concept")
    undecided = finder.search_images(SearchQuery(tag="night", kind="concept", undecided=True), UNLIMITED).results
    assert {match.matched_by for match in undecided} == {"prediction"}
    assert not {match.id for match in undecided} & nights
    with pytest.raises(UsageError, match="by tag"):
        SearchQuery(text="night", undecided=True)


def test_only_clearly_similar_images_are_confident(finder):
    matches = finder.by_id("images/0000.jpg", top_k=UNLIMITED)
    confident_ids = {match.id for match in matches if match.confident}
    assert confident_ids == find_ids(finder, id="images/0000.jpg")
    assert 0 < len(confident_ids) < len(matches) / 3
