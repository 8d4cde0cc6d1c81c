"""`make demo`: draw a collection, train on it without the encoder, and annotate a new picture with each method."""

import tempfile
from pathlib import Path

import tagloom
from tagloom.cli.terminal import print_result, show_progress
from tagloom.model import METHODS
from tagloom_training.demo import draw_collection, draw_picture
from tagloom_training.evaluation import format_held_out_summary
from tagloom_training.pipeline import train

_IMAGE_COUNT = 200
_TEST_IMAGE_SEED = 1_000


def main() -> None:
    """Run the demo in a temporary directory."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        print_result(f"Drawing {_IMAGE_COUNT} tagged landscapes, and training on their colours and edges.")
        with show_progress() as progress:
            trained = train(
                draw_collection(directory, _IMAGE_COUNT), directory / "model", features="color,edge", progress=progress
            )
        print_result(format_held_out_summary(trained.model))

        picture, tags, concepts = draw_picture(_TEST_IMAGE_SEED)
        print_result(f"\nA new picture shows: {', '.join(concepts + tags)}")
        tagger = tagloom.load(directory / "model")
        for method in METHODS:
            annotation = tagger.annotate(picture, method=method)
            accepted = [
                f"{label.label} {label.score:.2f}" for label in annotation.concepts + annotation.tags if label.accepted
            ]
            print_result(f"{method:>12}  {', '.join(accepted)}")


if __name__ == "__main__":
    main()
