"""The stored vocabularies and their scoring, with text vectors in place of image embeddings."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load, save

from tagloom.arrays import normalize_rows
from tagloom.encoders import DEFAULT_ENCODER, ENCODERS
from tagloom.labels import fold_text
from tagloom.starter import STARTER_THRESHOLD, StarterVocabulary, load_starter_vocabulary
from tagloom.starter import __main__ as command
from tagloom.starter.builder import build_tensors, read_word_list

TEXT_TOWER_ENCODERS = list({encoder.text.name: encoder for encoder in ENCODERS.values()}.values())
WORD_LIST = read_word_list()
VOCABULARY = load_starter_vocabulary(DEFAULT_ENCODER)


def get_accepted(cosines):
    """The labels accepted for the shortest embedding that has these cosines with these labels."""
    vectors = VOCABULARY.encode_names(list(cosines), DEFAULT_ENCODER)
    embedding = np.linalg.pinv(vectors) @ np.array(list(cosines.values()), dtype=np.float32)
    probabilities = VOCABULARY.predict_probabilities(embedding[None])[0]
    return {VOCABULARY.labels[column].name for column in np.flatnonzero(probabilities >= STARTER_THRESHOLD)}


@pytest.mark.parametrize("encoder", TEXT_TOWER_ENCODERS, ids=lambda encoder: encoder.text.name)
def test_the_stored_vocabulary_matches_the_word_list(encoder):
    vocabulary = load_starter_vocabulary(encoder)
    assert [label.name for label in vocabulary.labels] == list(WORD_LIST.phrases), "run python -m tagloom.starter"
    assert len({fold_text(label.name) for label in vocabulary.labels}) == len(vocabulary.labels) > 2_500
    expected = build_tensors(WORD_LIST, vocabulary.vectors, WORD_LIST.parameters[encoder.text.name])
    for name in "metadata", "vectors", "lineage", "family_roots", "biases":
        np.testing.assert_allclose(vocabulary.to_tensors()[name], expected[name], atol=0.02)


def test_the_stored_vectors_match_the_text_tower():
    for name in "bird", "beetle", "zebra", "eiffel tower":
        expected = normalize_rows(DEFAULT_ENCODER.text.encode_texts(WORD_LIST.phrases[name]).mean(axis=0))
        assert expected @ VOCABULARY.vectors[VOCABULARY.get_column(name)] > 0.95, "run python -m tagloom.starter"


def test_a_rebuild_encodes_only_new_labels_and_those_with_phrases(tmp_path, monkeypatch):
    encoded = []

    def encode_texts(self, texts):
        encoded.extend(texts)
        return normalize_rows(np.random.default_rng(0).normal(size=(len(texts), DEFAULT_ENCODER.embedding_size)))

    monkeypatch.setattr(type(DEFAULT_ENCODER.text), "encode_texts", encode_texts)
    monkeypatch.setattr(command, "get_vocabulary_path", lambda _: tmp_path / "output")
    word_list = replace(WORD_LIST, tags=[*WORD_LIST.tags, "zorb"], phrases=WORD_LIST.phrases | {"zorb": ["zorb"]})

    command.rebuild_vocabulary(word_list, DEFAULT_ENCODER)

    rebuilt = StarterVocabulary(load((tmp_path / "output").read_bytes()))
    assert rebuilt.get_column("zorb") == len(VOCABULARY.labels)
    assert {"zorb", "a beetle insect"} <= set(encoded)
    assert "zebra" not in encoded


def test_a_specific_label_implies_its_ancestors():
    assert get_accepted({"labrador": 0.3}) >= {"labrador", "dog", "pet", "animal"}


def test_one_species_wins_or_else_only_the_broader_word_is_accepted():
    species = {"robin", "sparrow", "wren"}
    assert get_accepted({"robin": 0.32, "sparrow": 0.26, "wren": 0.26}) & species == {"robin"}
    tied = get_accepted(dict.fromkeys(species, 0.28))
    assert "bird" in tied
    assert not tied & species


def test_unrelated_labels_do_not_compete():
    assert get_accepted({"zebra": 0.26, "rainbow": 0.26, "tulip": 0.26}) >= {"zebra", "rainbow", "tulip"}


def test_no_label_outscores_an_ancestor_or_depends_on_its_batch_or_on_storage():
    weights = np.random.default_rng(0).normal(0, 0.03, (80, len(VOCABULARY.labels))) ** 3
    embeddings = 0.5 * normalize_rows(weights @ VOCABULARY.vectors).astype(np.float32)
    probabilities = VOCABULARY.predict_probabilities(embeddings)

    ancestors, descendants = np.nonzero(WORD_LIST.is_descendant)
    assert (probabilities[:, ancestors] >= probabilities[:, descendants]).all()
    assert 0 <= probabilities.min() < probabilities.max() <= 1
    restored = StarterVocabulary(load(save(VOCABULARY.to_tensors())))
    np.testing.assert_allclose(restored.predict_probabilities(embeddings[-1:])[0], probabilities[-1], atol=1e-4)


def test_a_known_name_in_any_case_or_number_takes_its_labels_probability():
    names, embeddings = ["DOGS", "cloud", "Butterflies", "cherry"], 0.25 * VOCABULARY.vectors[::300]
    columns = [VOCABULARY.get_column(name) for name in names]
    assert [VOCABULARY.labels[column].name for column in columns] == ["dog", "clouds", "butterfly", "cherries"]
    scores = VOCABULARY.predict_names(embeddings, names, VOCABULARY.encode_names(names, DEFAULT_ENCODER))
    np.testing.assert_array_equal(scores, VOCABULARY.predict_probabilities(embeddings)[:, columns])


def test_an_encoder_without_a_stored_vocabulary_scores_every_name_as_free_text():
    encoder = replace(DEFAULT_ENCODER, text=replace(DEFAULT_ENCODER.text, name="other"))
    vocabulary, vectors = load_starter_vocabulary(encoder), VOCABULARY.vectors[:3]
    assert vocabulary.predict_probabilities(vectors).shape == (3, 0)
    np.testing.assert_allclose(
        vocabulary.predict_names(vectors / 4, ["a", "b", "dog"], vectors),
        encoder.text.compute_probabilities(vectors / 4, vectors, "tag"),
    )
