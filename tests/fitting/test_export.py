"""An export scores like its version, and holds nothing of a single photo."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from tagloom.arrays import normalize_rows
from tagloom.model import export_version, load_model
from tests.methods.problems import compute_map
from tests.support.collections import (
    create_collection,
    fit_collection,
    generate_collection,
    generate_named_collection,
    select_rows,
)


def export_collection(collection, directory):
    model = fit_collection(collection, directory / "version")
    export_version(directory / "version", directory / "export")
    return model, load_model(directory / "export")


def test_an_export_keeps_the_accuracy(tmp_path):
    whole = generate_collection(900, 30)
    test = select_rows(whole, slice(500, None))
    model, exported = export_collection(select_rows(whole, slice(500)), tmp_path)
    before, after = (compute_map(m.predict_scores(test.features), test.present) for m in (model, exported))
    assert after > before - 0.01
    assert exported.load_held_out() is None


def test_an_export_of_alike_photos_does_not_take_them_for_out_of_distribution(tmp_path):
    collection = generate_named_collection(120, ["giraffe", "pizza", "violin"])
    [(block, embeddings)] = collection.features.items()
    # Each subject's photos are so alike that a group must include other subjects to be unlike each of its members.
    subjects = collection.present.toarray()
    embeddings = normalize_rows(embeddings + 2.5 * subjects @ normalize_rows(subjects.T @ embeddings))
    _, exported = export_collection(replace(collection, features={block: embeddings}), tmp_path)
    novelty = exported.weights.ensemble.novelty
    assert np.quantile(novelty.predict_inliers(embeddings), 0.05) > 0.99
    assert novelty.predict_inliers(-embeddings).max() < 0.01


@pytest.mark.parametrize("rows", [np.arange(2), np.arange(4), np.arange(45), np.arange(15).repeat(4)], ids=len)
def test_no_exported_vector_is_one_photo_even_in_a_tiny_collection_or_in_bursts(tmp_path, rows):
    collection = select_rows(generate_named_collection(45, ["giraffe", "pizza", "violin"]), rows)
    collection = replace(collection, identities=[str(row) for row in range(len(rows))])
    model, exported = export_collection(collection, tmp_path)
    embeddings, vectors = model.embed_visual(collection.features), model.weights.space.transform(collection.features)
    photos = [embeddings, vectors]
    if model.weights.ensemble:
        photos.append(model.weights.ensemble.base_models.landmarks.points)
        assert model.is_training_image(collection.features).all()
    for key, array in load_file(tmp_path / "export" / "weights.safetensors").items():
        for stored in (np.atleast_2d(array), np.atleast_2d(array.T)) if not key.endswith(".transform") else ():
            for photo in photos:
                if stored.shape[1] == photo.shape[1]:
                    assert (normalize_rows(stored.astype(float)) @ photo.T).max(initial=0) < 0.96, key
    assert not exported.is_training_image(collection.features).any()


def test_an_export_has_no_capture_time_position_or_directory(tmp_path):
    collection, events = generate_collection(60, 6), np.arange(60) % 3
    listed = collection.listed.toarray()
    listed[:, 0] = events == 0
    collection = replace(
        create_collection(collection.features, collection.labels, listed),
        taken_at=np.where(events < 2, events * 1e6, np.nan),
        latitude=events + 10.0,
        longitude=events + 10.0,
        directories=[f"/private/{event}" for event in events],
    )
    model, exported = export_collection(collection, tmp_path)
    assert len(model.weights.events.sites)
    assert "/private" in (tmp_path / "version" / "manifest.json").read_text()
    assert "/private" not in (tmp_path / "export" / "manifest.json").read_text()
    assert not len(exported.weights.events.sites)
    assert not len(exported.weights.events.index.start_times)
