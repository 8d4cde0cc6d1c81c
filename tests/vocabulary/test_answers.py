"""Terms in answers, with an encoder whose images and texts are colors."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tagloom.annotation import texts
from tagloom.annotation.tagger import Tagger
from tagloom.curation.vocabulary import import_vocabulary
from tagloom.encoders import ENCODERS
from tagloom.errors import UsageError
from tagloom.repository import ModelRepository
from tagloom_training.pipeline import train
from tests.encoder.test_toy_encoder import TOY_ENCODER, save_color_image

# The toy text tower reads only the names of colors. `gray` is its origin, and so means nothing.
TABLE = """label,id,synonyms,description,group
black|red,1,,,
black|gray,2,,yellow,
cyan,3,aqua,,
"""


@pytest.fixture
def tagger(tmp_path, monkeypatch):
    monkeypatch.setitem(ENCODERS, TOY_ENCODER.name, replace(TOY_ENCODER, text=replace(TOY_ENCODER.text)))
    colors = ["red", "lime", "blue"] * 8
    rows = [f"{save_color_image(tmp_path / f'{i}.png', color, i).name}\t{color}" for i, color in enumerate(colors)]
    (tmp_path / "labels.tsv").write_text("\n".join(["path\ttags", *rows]))
    train(tmp_path / "labels.tsv", tmp_path / "model", features="toy")
    with ModelRepository.open(tmp_path / "model") as repository:
        yield Tagger(repository)


def annotate(tagger, color, **options):
    annotation = tagger.annotate(Image.new("RGB", (32, 32), color), **options)
    return {label.label: label for label in annotation.concepts + annotation.tags}


def test_terms_apply_without_training_and_a_closed_vocabulary_predicts_nothing_else(tagger):
    result = import_vocabulary(tagger.repository, TABLE.encode())
    assert result.edit.details["other_label_examples"] == ["blue", "lime"]
    described = annotate(tagger, "yellow")["gray"]
    assert (described.accepted, described.path, described.id, described.origin) == (
        True,
        ("black", "gray"),
        "2",
        "library",
    )
    assert annotate(tagger, "red")["red"].id == "1"
    assert not annotate(tagger, "red")["gray"].accepted
    assert annotate(tagger, "cyan", labels="Aqua")["cyan"].accepted
    assert annotate(tagger, "blue")["blue"].accepted

    edit = tagger.repository.library.set_closed(True)
    assert annotate(tagger, "blue").keys() == {"red", "gray", "cyan"}
    labels = annotate(tagger, "yellow", labels=["black", "gray"])
    assert (labels["black"].accepted, labels["black"].score) == (True, labels["gray"].score)
    with pytest.raises(UsageError, match="closed"):
        annotate(tagger, "blue", labels="blue")
    tagger.repository.library.undo_edit(edit.id)
    assert "blue" in annotate(tagger, "blue")


def test_stored_vectors_spare_the_text_tower_after_a_restart_and_in_the_next_edition(tagger, monkeypatch):
    import_vocabulary(tagger.repository, TABLE.encode())
    expected = annotate(tagger, "yellow")
    monkeypatch.setattr(type(TOY_ENCODER.text), "encode_texts", None)
    assert import_vocabulary(tagger.repository, TABLE.encode()).total == 0
    assert annotate(Tagger(tagger.repository), "yellow") == expected


def test_a_large_vocabulary_scores_its_best_terms_like_a_small_one(tagger, monkeypatch):
    colors = [f"#{value:06x}" for value in np.random.default_rng(0).choice(2**24, 60, replace=False)]
    import_vocabulary(tagger.repository, "\n".join(colors).encode(), closed=True)
    expected = {name: label.score for name, label in annotate(tagger, "orange", top_k=5).items()}
    monkeypatch.setattr(texts, "_SHORTLIST_SIZE", 8)
    actual = {name: label.score for name, label in annotate(tagger, "orange", top_k=5).items()}
    assert actual == pytest.approx(expected, abs=1e-5)


def test_an_interrupted_import_changes_no_term_and_resumes(tagger, monkeypatch):
    def interrupt(stage, done, total):
        if done >= 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(texts, "_PHRASES_PER_WRITE", 2)
    with pytest.raises(KeyboardInterrupt):
        import_vocabulary(tagger.repository, TABLE.encode(), progress=interrupt)
    assert not tagger.repository.library.get_terms()
    assert import_vocabulary(tagger.repository, TABLE.encode()).total == 4


def test_training_starts_from_a_terms_meaning_and_not_from_its_name(tagger):
    import_vocabulary(tagger.repository, TABLE.encode())
    [_, described, _] = tagger.get_vocabulary().terms
    [(_, vector)] = texts.read_term_texts(tagger.repository.library, ENCODERS["toy"], [described.label]).values()
    tagger.repository.library.add_feedback("0.png", [], ["gray"])
    train(None, tagger.repository.path, force=True)

    trained = Tagger(tagger.repository)
    column = trained.model.get_column("tag", "gray")
    assert trained.model.weights.names.texts[column] == pytest.approx(vector, abs=1e-2)
    label = annotate(trained, "yellow")["gray"]
    assert (label.accepted, label.origin, label.id) == (True, "library", "2")
