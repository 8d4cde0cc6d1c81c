import numpy as np
import pytest

from tagloom.annotation.options import AnnotationOptions
from tagloom.annotation.tagger import Tagger
from tagloom.errors import NotFoundError, UsageError
from tagloom.ingestion.uploads import ingest_upload
from tagloom.library import ImageFilter
from tagloom.model import load_starter_model
from tagloom.repository import ModelRepository
from tagloom.search import Finder
from tagloom_training.demo import draw_picture
from tests.support.sample_files import save_to_bytes

FIRST_ID = "images/0000.jpg"
UNLIMITED = 10**12


def get_ids(matches):
    return [match.id for match in matches]


def draw_with_tag(tag, start=5_000_000):
    return next(picture for picture, tags, _ in map(draw_picture, range(start, start + 99)) if tag in tags)


@pytest.mark.parametrize("space", ["visual", "latent"])
def test_neighbours_share_a_tag_and_leave_out_the_query(finder, repository, space):
    shared = []
    for entry in repository.library.get_page(limit=20).entries:
        matches = finder.by_id(entry.id, space, top_k=5)
        assert len(matches) == 5
        assert entry.id not in get_ids(matches)
        assert [match.score for match in matches] == sorted((match.score for match in matches), reverse=True)
        shared += [bool(set(match.tags) & set(entry.tags)) for match in matches]
    assert np.mean(shared) > 0.9


def test_scores_are_the_cosines_of_the_visual_vectors(finder, repository, model):
    def get_vector(id):
        return model.embed_visual(repository.library.get_features(id, model.manifest.extractors))[0]

    matches = finder.by_id(FIRST_ID, top_k=UNLIMITED)
    assert len(matches) == repository.library.count_images() - 1
    assert [match.score for match in matches] == pytest.approx(
        [get_vector(FIRST_ID) @ get_vector(m.id) for m in matches], abs=0.01
    )
    assert get_ids(finder.by_id(FIRST_ID, top_k=UNLIMITED, min_score=0.3)) == [m.id for m in matches if m.score >= 0.3]


def test_an_image_added_elsewhere_is_found_at_once_and_a_deleted_one_is_gone(finder, repository, add_image):
    features = add_image("new", draw_with_tag("balloon"), ["sea", "holiday"])
    assert get_ids(finder.by_features(features, top_k=1)) == ["new"]
    assert get_ids(finder.by_tag("Holiday")) == ["new"]
    assert "new" in get_ids(finder.by_tag("balloon", top_k=UNLIMITED, min_score=0.5))

    deleted_ids = ["new", *get_ids(finder.by_id("new", top_k=3))]
    for id in deleted_ids:
        repository.library.delete_image(id)
    assert len(finder.by_features(features, top_k=10)) == 10
    for answer in (
        finder.by_features(features, "visual", UNLIMITED),
        finder.by_features(features, "latent", UNLIMITED),
        finder.by_tag("balloon", top_k=UNLIMITED),
        finder.audit(UNLIMITED),
        finder.review(UNLIMITED),
    ):
        assert answer
        assert not set(get_ids(answer)) & set(deleted_ids)


def test_a_replaced_image_is_found_once_by_its_new_pixels(finder, add_image):
    features = add_image(FIRST_ID, draw_with_tag("snow"))
    matches = finder.by_features(features, top_k=UNLIMITED)
    assert matches[0].id == FIRST_ID
    assert get_ids(matches).count(FIRST_ID) == 1


@pytest.mark.parametrize("space", ["visual", "latent"])
def test_a_tag_finds_peoples_images_then_the_models_and_never_rejected_ones(finder, repository, add_image, space):
    tagged = {entry.id for entry in repository.library.get_page(ImageFilter(with_tags=["snow"]), limit=1000).entries}
    add_image("untagged", draw_with_tag("snow"))
    matches = finder.by_tag("snow", space, top_k=len(tagged) + 1)
    assert set(get_ids(matches[:-1])) == tagged
    assert {match.score for match in matches[:-1]} == {1}
    assert (matches[-1].id, matches[-1].tags) == ("untagged", [])

    rejected = "untagged", matches[0].id
    for id in rejected:
        repository.library.add_feedback(id, [], ["Snow"])
    assert not set(get_ids(finder.by_tag("snow", space, top_k=UNLIMITED))) & set(rejected)

    other_id = repository.library.get_page(ImageFilter(with_tags=["sea"], without_tags=["snow"]), limit=1).entries[0].id
    repository.library.add_feedback(other_id, ["snow"], [])
    assert set(get_ids(finder.by_tag("snow", space, top_k=len(tagged)))) == tagged - set(rejected) | {other_id}


def test_a_concept_is_found_like_a_tag(finder, repository):
    matches = finder.by_tag("night", top_k=5)
    assert [repository.library.get_entry(id).concepts for id in get_ids(matches)] == [["night"]] * 5


def test_what_cannot_be_searched_says_why(repository, model):
    finder = Finder(repository, model)
    with pytest.raises(NotFoundError, match="nowhere"):
        finder.by_id("nowhere")
    with pytest.raises(NotFoundError, match="unicorn"):
        finder.by_tag("unicorn")
    with pytest.raises(UsageError, match="encoder"):
        finder.by_text("a boat")


def test_the_starter_searches_an_untagged_library(tmp_path):
    model = load_starter_model()
    with ModelRepository.open(tmp_path / "empty", database_url="", create=True) as repository:
        finder, tagger = Finder(repository, model), Tagger(repository, model)
        assert finder.by_text("balloon") == finder.by_tag("tree") == []
        assert finder.audit() == finder.review() == finder.duplicates() == []

        drawn = {tuple(tags): picture for picture, tags, _ in map(draw_picture, range(300))}
        for id, tags in ("1", ("sea", "balloon")), ("2", ("grass", "house")), ("3", ("snow", "tree")):
            ingest_upload(tagger, save_to_bytes(drawn[tags], "PNG"), id=id)
        assert [finder.by_text(word)[0].id for word in ("balloon", "house", "tree")] == ["1", "2", "3"]
        assert len(finder.by_id("2")) == 2
        assert {question.id for question in finder.review(10)} == {"1", "2", "3"}

        for entry, annotation in tagger.annotate_rows(finder.get_rows(), AnnotationOptions()):
            for label in annotation.concepts + annotation.tags:
                if label.accepted:
                    assert entry.id in [match.id for match in finder.by_text(label.label) if match.confident]
                    assert entry.id not in get_ids(finder.by_text(f'picture -"{label.label}"'))

        repository.library.add_feedback("2", [], ["house"])
        assert "2" not in get_ids(finder.by_text("House"))
        repository.library.add_feedback("1", ["Anna"], [])
        assert [(match.id, match.matched_by) for match in finder.by_text("anna", top_k=1)] == [("1", "label")]
        with pytest.raises(UsageError, match="latent"):
            finder.by_id("2", "latent")
