"""Everyday photos with several objects: the untrained starter, text search, pairs of subjects, and regions.

python -m benchmarks.objects DATA [--work DIR] [--features BLOCKS]

DATA holds coco/. Only its test rows and the photos of boxes.tsv are used. `benchmarks.reproduce` runs this too.
"""

import argparse
import csv
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.sparse import csr_array

from benchmarks.trial import Trial
from tagloom.annotation.options import validate_options
from tagloom.annotation.ranking import build_annotations
from tagloom.annotation.tagger import Tagger
from tagloom.arrays import FloatArray
from tagloom.features import DEFAULT_BLOCKS, FeatureExtractor, parse_blocks
from tagloom.images import Fingerprint, decode_image
from tagloom.library import EncodedImage, ImageRecord
from tagloom.model import load_starter_model
from tagloom.repository import ModelRepository
from tagloom.search import Finder, SearchQuery
from tagloom_training.metrics import compute_average_precisions
from tests.support.collections import select_features
from tests.support.trials import predict_zero_shot


def iter_figures(trial: Trial, directory: Path, blocks: str) -> Iterator[tuple[str, str]]:
    """Yield each measure's name and value, for the `trial` of the labels.tsv in `directory`."""
    names, truth = [label.name for label in trial.training.labels], trial.test.present.toarray() > 0
    with (
        tempfile.TemporaryDirectory() as scratch,
        ModelRepository.open(scratch, database_url="", create=True) as repository,
    ):
        tagger = Tagger(repository, load_starter_model(parse_blocks(blocks)))
        options = validate_options(labels=names, top_k=len(names))
        annotations = build_annotations(tagger.get_vocabulary(), trial.test.features, options, [{}] * len(truth))
        by_name = [{label.label: label for label in annotation.tags} for annotation in annotations]
        scores = np.array([[labels[name].score for name in names] for labels in by_name])
        accepted = np.array([[labels[name].accepted for name in names] for labels in by_name])
        precision, recall = truth[accepted].mean(), accepted[truth].mean()
        yield "untrained, by label=: mAP", _format_map(scores, trial)
        yield "its accepted labels: P, R, F1", f"{precision:.3f}, {recall:.3f}, {2 / (1 / precision + 1 / recall):.3f}"
        yield "a region's centre is in a box of its object", _measure_regions(tagger, directory)

        # Each half is a photo whose one animal is accepted in it alone: as its subject, or also if it is small.
        animals, encoder = truth[:, columns := [names.index("dog"), names.index("cat")]], tagger.model.encoder
        assert encoder is not None
        is_subject = predict_zero_shot({encoder.name: trial.test.features[encoder.name]}, ["dog", "cat"]) >= 0.5
        for title, is_found in ("accepted without tokens", is_subject), ("accepted with tokens", accepted[:, columns]):
            is_used = is_found & animals & ~animals[:, ::-1]
            dogs, cats = ([directory / trial.test_ids[row] for row in np.flatnonzero(x)] for x in is_used.T)
            pairs = [_join_images(*paths) for paths in zip(dogs, cats, strict=False)]
            both = sum(all(x.accepted for x in tagger.annotate(pair, labels=["dog", "cat"]).tags) for pair in pairs)
            yield f"a dog beside a cat, each {title} alone: both accepted", f"{both} of {len(pairs)}"
        yield "text search in the untagged test photos: mAP", _format_map(_rank_by_search(tagger, trial, names), trial)


def _format_map(scores: FloatArray, trial: Trial) -> str:
    return f"{np.nanmean(compute_average_precisions(scores, csr_array(trial.test.present))):.3f}"


def _join_images(*paths: Path) -> Image.Image:
    return Image.fromarray(np.hstack([np.asarray(decode_image(path).resize((256, 256))) for path in paths]))


def _measure_regions(tagger: Tagger, directory: Path) -> str:
    """Ask for each object of each photo. A null region counts as the whole picture."""
    boxes: dict[Path, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    with (directory / "boxes.tsv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            boxes[directory / row["path"]][row["label"]].append([float(row[x]) for x in ("x", "y", "width", "height")])
    names, hits = sorted({name for objects in boxes.values() for name in objects}), []
    for path, objects in boxes.items():
        annotation = tagger.annotate(path, labels=list(objects), top_k=len(names), explain=True)
        for label in annotation.tags:
            region, edges = label.region, np.array(objects[label.label])
            centre = np.array([region.x + region.width / 2, region.y + region.height / 2] if region else [0.5, 0.5])
            is_inside = (edges[:, :2] <= centre) & (centre <= edges[:, :2] + edges[:, 2:])
            hits.append((is_inside.all(axis=1).any(), label.accepted))
    is_hit, is_accepted = np.array(hits).T
    return f"{is_hit.mean():.1%} of {len(hits)} objects; {is_hit[is_accepted].mean():.1%} of those accepted"


def _rank_by_search(tagger: Tagger, trial: Trial, names: list[str]) -> FloatArray:
    """Return test rows x names: minus each photo's position in the results."""
    keys, row_count = FeatureExtractor(tagger.model.blocks, lazy=True).keys, len(trial.test_ids)
    features = {block: trial.test.features[block] for block in keys}
    records = [ImageRecord(str(row), Fingerprint(f"{row:064x}", ""), ()) for row in range(row_count)]
    encodings = [
        EncodedImage.from_features(record.fingerprint, select_features(features, [row]), keys, b"-")
        for row, record in enumerate(records)
    ]
    tagger.repository.library.add_images(records, encodings)
    finder, ranks = Finder(tagger.repository, tagger.model), np.full((row_count, len(names)), -float(row_count))
    for column, name in enumerate(names):
        results = finder.search_images(SearchQuery(text=name), top_k=row_count).results
        ranks[[int(match.id) for match in results], column] = -np.arange(len(results))
    return ranks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path)
    parser.add_argument("--features", default=",".join(DEFAULT_BLOCKS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(options.data / "coco" / "labels.tsv", options.features, options.work or Path(scratch))
    for measure, value in iter_figures(trial, options.data / "coco", options.features):
        print(f"{measure}: {value}", flush=True)


if __name__ == "__main__":
    main()
