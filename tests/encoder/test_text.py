from dataclasses import replace

import numpy as np
import pytest

from tagloom.connectors.reading import read_source
from tagloom.encoders import DEFAULT_ENCODER, ENCODERS, text
from tagloom.features import FeatureExtractor
from tagloom.images import decode_image

CONCEPTS = ("flowers", "snow", "sunset", "dog")
TRANSLATIONS = {
    "English": CONCEPTS,
    "German": ("Blumen", "Schnee", "Sonnenuntergang", "Hund"),
    "Russian": ("цветы", "снег", "закат", "собака"),
    "Chinese": ("花朵", "雪", "日落", "狗"),
    "Japanese": ("お花", "雪景色", "夕焼け", "犬"),
}
PHOTOS_PER_CONCEPT = 3


@pytest.fixture
def text_encoder():
    """The default text encoder, with an empty cache."""
    return replace(DEFAULT_ENCODER.text)


@pytest.fixture(scope="module")
def photo_embeddings(shared_data):
    """Concepts x photos x embedding size: photos that have one of `CONCEPTS` and none of the others."""
    examples, extractor = read_source(shared_data / "nuswide" / "labels.tsv").training, FeatureExtractor(["siglip2"])
    embeddings = {concept: [] for concept in CONCEPTS}
    for example in examples:
        concepts = [label.name for label in example.labels if label.kind == "concept" and label.name in CONCEPTS]
        if len(concepts) == 1 and len(embeddings[concepts[0]]) < PHOTOS_PER_CONCEPT:
            embeddings[concepts[0]].append(extractor.extract(decode_image(example.path))["siglip2"][0])
    return np.array(list(embeddings.values()))


@pytest.mark.parametrize("language", TRANSLATIONS)
def test_names_in_any_language_rank_their_own_photos_first(photo_embeddings, language):
    names = ENCODERS["siglip2"].text.encode_texts(TRANSLATIONS[language])
    mean_cosines = (photo_embeddings @ names.T).mean(axis=1)
    assert mean_cosines.argmax(axis=0).tolist() == [0, 1, 2, 3]


def test_an_embedding_is_independent_of_its_batch(text_encoder):
    batch = text_encoder.encode_texts(["a red tractor in a field", "Möwe", "a red tractor in a field"], thread_count=2)
    np.testing.assert_array_equal(replace(text_encoder).encode_texts(["Möwe"], thread_count=1)[0], batch[1])
    np.testing.assert_array_equal(batch[0], batch[2])
    assert batch[0] @ batch[1] < 0.9


def test_the_cache_ignores_case_and_evicts_the_least_recently_used_text(text_encoder, monkeypatch):
    monkeypatch.setattr(text, "MAX_CACHED_TEXTS", 2)
    text_encoder.encode_texts(["gull", "tern", " GULL"], thread_count=1)
    assert text_encoder.find_uncached_texts(["Gull ", "tern", "puffin"]) == ["puffin"]
    text_encoder.encode_texts(["gull", "puffin"], thread_count=1)
    assert text_encoder.find_uncached_texts(["gull", "tern", "puffin"]) == ["tern"]


def test_text_towers_share_no_embeddings():
    old, new = (ENCODERS[name].text for name in ("siglip", "siglip2"))
    old_embedding = old.encode_texts(["a phrase for one tower"])[0]
    assert new.find_uncached_texts(["a phrase for one tower"])
    assert old_embedding @ new.encode_texts(["a phrase for one tower"])[0] < 0.5
    assert old.tower.key != new.tower.key


@pytest.mark.parametrize("phrase", ["", "{0} {}", "caf\udce9", "\x00", pytest.param("word " * 5000, id="long")])
def test_any_text_gives_a_unit_vector(text_encoder, phrase):
    [embedding] = text_encoder.encode_texts([phrase])
    assert embedding.dtype == np.float32
    assert np.linalg.norm(embedding) == pytest.approx(1, abs=1e-5)
