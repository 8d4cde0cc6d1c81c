"""Collections of every degenerate shape can be trained on, served and written to."""

import random
import shutil
import tempfile
from pathlib import Path

import pytest

import tagloom
from tagloom.errors import SourceError
from tagloom.features import FeatureExtractor
from tagloom.repository import ModelRepository
from tagloom_training.pipeline import train
from tests.support.uploads import make_photo, run_command

WORDS = ["dog", "cat", "tree", "boat", "car", "sky"]
SHAPES = {
    "no labels": lambda index: ("", ""),
    "only rejections": lambda index: ("", ""),
    "one label on all": lambda index: ("dog", ""),
    "one label on one": lambda index: ("" if index else "dog", ""),
    "all different": lambda index: (WORDS[index], ""),
    "only concepts": lambda index: ("", WORDS[index % 2]),
    "one name as both kinds": lambda index: ("dog", "dog"),
}


@pytest.fixture(scope="module")
def photo_paths(tmp_path_factory):
    """Six photos, of which each is encoded once however many collections have it."""
    directory, extract, results = tmp_path_factory.mktemp("photos"), FeatureExtractor.extract, {}

    def extract_once(extractor, image):
        if (key := (extractor.blocks, image.tobytes())) not in results:
            results[key] = extract(extractor, image)
        return results[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FeatureExtractor, "extract", extract_once)
        for index in range(len(WORDS)):
            (directory / f"{index}.jpg").write_bytes(make_photo(index))
        yield sorted(directory.iterdir())


def draw_cases(features, draw_count):
    """Every shape, with seeded sizes and feedback. The simplest shapes also get a single image."""
    generator = random.Random(0)
    yield from ((features, shape, 1, False) for shape in ("no labels", "one label on all"))
    for shape in [*SHAPES] * draw_count:
        yield features, shape, generator.randint(2, len(WORDS)), generator.random() < 0.3


@pytest.mark.parametrize(
    ("features", "shape", "image_count", "has_feedback"),
    sorted({*draw_cases("color,edge", 3), *draw_cases("color,edge,siglip2,tokens", 1)}),
)
def test_train_serve_and_write(photo_paths, features, shape, image_count, has_feedback):
    with tempfile.TemporaryDirectory() as scratch:
        photos, model_directory = Path(scratch, "photos"), Path(scratch, "model")
        photos.mkdir()
        paths = [Path(shutil.copy(path, photos)) for path in photo_paths[:image_count]]
        rows = [SHAPES[shape](index) for index in range(image_count)]
        has_labels, source = any(map(any, rows)), photos
        if has_labels:
            lines = [
                "path\ttags\tconcepts",
                *("\t".join([path.name, *row]) for path, row in zip(paths, rows, strict=True)),
            ]
            (source := photos / "labels.tsv").write_text("\n".join(lines))
        if not has_labels and "siglip2" not in features:
            with pytest.raises(SourceError, match="No image has a label"):
                train(source, model_directory, features=features)
            return

        model = train(source, model_directory, features=features).model
        assert model.is_starter != has_labels
        if is_rejected := shape == "only rejections" or (has_feedback and image_count > 1):
            with ModelRepository.open(model_directory) as repository:
                repository.library.add_feedback(paths[-1].name, [], ["boat"])
            train(None, model_directory, force=True)

        tagger = tagloom.load(model_directory)
        annotation = tagger.annotate(paths[-1], top_k=5000, explain=True)
        labels = annotation.concepts + annotation.tags
        assert set(rows[0]) - {""} <= {label.label for label in labels}
        assert 0 <= annotation.novelty <= 1
        assert not is_rejected or not any(label.accepted for label in labels if label.label == "boat")
        tagger.repository.close()

        originals = [path.read_bytes() for path in paths]
        assert run_command("write", photos, "--model", model_directory) == 0
        assert [path.read_bytes() for path in paths] == originals
