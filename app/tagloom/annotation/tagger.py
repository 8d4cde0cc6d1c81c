"""`Tagger`: the one path from an image to its labels, shared by the command line, HTTP and Python."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import batched
from os import PathLike
from pathlib import Path
from typing import BinaryIO, Unpack

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from tagloom.annotation.explanation import Explainer
from tagloom.annotation.options import AnnotationArguments, AnnotationOptions, validate_options
from tagloom.annotation.ranking import build_annotations, encode_free_texts, find_free_texts, has_stored_vector
from tagloom.annotation.schemas import Annotation
from tagloom.annotation.vocabulary import Feedback, ServedVocabulary, VocabularyCache
from tagloom.arrays import Features, FloatArray, IntArray
from tagloom.cpus import get_cpu_count
from tagloom.errors import ImageError, NotFoundError, TagloomError, TooLargeError, UsageError
from tagloom.images import Fingerprint, decode_image
from tagloom.library import LibraryEntry
from tagloom.metadata.capture import CaptureMetadata
from tagloom.metadata.embedded import read_capture_metadata
from tagloom.model import Model
from tagloom.progress import ProgressCallback, ignore_progress
from tagloom.repository import ModelRepository

type ImageSource = str | PathLike[str] | bytes | BinaryIO | Image.Image
type StageTimer = Callable[[str], AbstractContextManager[object]]
"""Given the name of a stage (`feedback`, `decode`, `extract` or `score`), returns a context manager that times it."""

_ROWS_PER_BATCH = 256
"""Library rows scored together: their score matrices, with the starter's columns, take a few megabytes."""
_READ_AHEAD_PER_THREAD = 8


@dataclass(frozen=True, slots=True)
class PhotoInputs:
    """All that determines the annotation of one photo."""

    features: Features
    """For each of the model's blocks, an array of shape (1, block size)."""
    capture: CaptureMetadata = field(default_factory=CaptureMetadata)
    fingerprint: Fingerprint | None = None
    """`None` for a Pillow image, which has no file."""
    feedback: Feedback = field(default_factory=dict)


class Tagger:
    """One model version with its feature extractor and its library's feedback. Thread-safe.

    Args:
        repository: The model directory.
        model: The version to use; by default the current one.
        progress: Receives the progress of the encoder's first download.
        stage_timer: Times each stage of an annotation.
        lazy: Whether to load the encoder only at the first photo that the library does not have.
    """

    def __init__(
        self,
        repository: ModelRepository,
        model: Model | None = None,
        *,
        progress: ProgressCallback = ignore_progress,
        stage_timer: StageTimer = nullcontext,
        lazy: bool = False,
    ) -> None:
        self.repository = repository
        self.model = repository.load_model() if model is None else model
        self.extractor = self.model.create_extractor(progress=progress, lazy=lazy)
        self._time_stage = stage_timer
        self._vocabulary_cache = VocabularyCache(repository, self.model)
        self._explainer = Explainer(self.model, lambda: repository.library if repository.has_library else None)

    def annotate(self, image: ImageSource, **options: Unpack[AnnotationArguments]) -> Annotation:
        """Annotate a path, a file's bytes, a seekable binary file or a Pillow image.

        The options are the fields of `AnnotationOptions`. Feedback follows a file's photo identity, so it does not
        apply to a Pillow image.
        """
        return self.annotate_with_options(image, validate_options(**options))

    def annotate_all[Source: ImageSource](
        self, images: Iterable[Source], **options: Unpack[AnnotationArguments]
    ) -> Iterator[tuple[Source, Annotation | TagloomError]]:
        """Yield each image in order with its annotation, or with the error from reading it. Uses every core."""
        validated_options = validate_options(**options)
        if texts := self.find_uncached_texts(validated_options):
            self.encode_texts(texts)

        def try_annotate(image: Source) -> tuple[Source, Annotation | TagloomError]:
            try:
                return image, self.annotate_with_options(image, validated_options)
            except (ImageError, TooLargeError) as error:
                return image, error

        thread_count = get_cpu_count()
        with limit_blas_threads(), ThreadPoolExecutor(thread_count) as pool:
            yield from pool.map(try_annotate, images, buffersize=_READ_AHEAD_PER_THREAD * thread_count)

    def annotate_with_options(self, image: ImageSource, options: AnnotationOptions) -> Annotation:
        """Like `annotate`, for options that are already validated."""
        return self.annotate_photo(self.load_photo(image), options)

    def load_photo(self, image: ImageSource) -> PhotoInputs:
        """Read a photo's features, capture metadata and feedback. A photo that the library has is not decoded.

        Raises:
            ImageError: The file is unreadable, damaged or not an image.
            TooLargeError: The file exceeds the byte or pixel limit.
        """
        source = Path(image) if isinstance(image, str | PathLike) else image
        if isinstance(source, Image.Image):
            return PhotoInputs(self.extract_features(self.decode_image(source)), read_capture_metadata(source))
        with self._time_stage("feedback"):
            fingerprint = self.repository.identify(source)
            features = self.repository.find_features(fingerprint, self.extractor.keys)
            feedback = self.repository.get_feedback(fingerprint.identity)
        if features is None:
            features = self.extract_features(self.decode_image(source))
        return PhotoInputs(features, read_capture_metadata(source), fingerprint, feedback)

    def annotate_photo(self, photo: PhotoInputs, options: AnnotationOptions) -> Annotation:
        """Score and rank the labels of a photo from `load_photo`."""
        with self._time_stage("score"):
            vocabulary = self.get_vocabulary()
            [annotation] = build_annotations(vocabulary, photo.features, options, [photo.feedback], [photo.capture])
            if options.explain:
                identity = photo.fingerprint.identity if photo.fingerprint else None
                self._explainer.explain(annotation, vocabulary, photo.features, identity)
        return annotation

    def annotate_entry(self, entry: LibraryEntry, options: AnnotationOptions) -> Annotation:
        """Annotate a library image from its stored features, capture metadata and feedback."""
        if not (results := self._annotate_entries([entry], options)):
            raise NotFoundError(f"The image {entry.id!r} was deleted.")
        return results[0][1]

    def annotate_rows(
        self, rows: Sequence[int] | IntArray, options: AnnotationOptions
    ) -> Iterator[tuple[LibraryEntry, Annotation]]:
        """Like `annotate_entry` for many library rows, in their order and in constant memory. Skips deleted rows."""
        for batch in batched(map(int, rows), _ROWS_PER_BATCH, strict=False):
            entries_by_row = self.repository.library.get_entries(batch)
            yield from self._annotate_entries([entries_by_row[row] for row in batch if row in entries_by_row], options)

    def get_vocabulary(self) -> ServedVocabulary:
        """The model's labels after the renames, merges and deletions that the library holds now."""
        return self._vocabulary_cache.get()

    def find_uncached_texts(self, options: AnnotationOptions) -> list[str]:
        """The names in `options.labels` that annotating would have to run the text tower for."""
        if not options.labels or (encoder := self.extractor.encoder) is None:
            return []
        texts = find_free_texts(self.get_vocabulary(), options)
        return encoder.text.find_uncached_texts(
            text for text in texts if not has_stored_vector(self.model, encoder, text)
        )

    def encode_texts(self, texts: Sequence[str]) -> FloatArray:
        """Encode and cache `texts` with the model's text tower. Returns unit rows: (texts, embedding size)."""
        if (encoder := self.extractor.encoder) is None:
            raise UsageError(
                f"Encoding text needs a model with an encoder; its features are {','.join(self.model.blocks)}."
            )
        return encode_free_texts(self.model, encoder, texts)

    def decode_image(self, image: ImageSource) -> Image.Image:
        """Decode `image` to upright sRGB pixels."""
        with self._time_stage("decode"):
            return decode_image(Path(image) if isinstance(image, str | PathLike) else image)

    def extract_features(self, pixels: Image.Image) -> Features:
        """Compute the model's feature blocks, each of shape (1, block size)."""
        with self._time_stage("extract"):
            return self.extractor.extract(pixels)

    def _annotate_entries(
        self, entries: Sequence[LibraryEntry], options: AnnotationOptions
    ) -> list[tuple[LibraryEntry, Annotation]]:
        """Annotate `entries` as one batch, without those that were deleted since they were read."""
        library, rows = self.repository.library, [entry.row for entry in entries]
        blocks = list(library.iter_features(self.extractor.keys, rows))
        # An image that was added under a version with other features has only its thumbnail until the backfill.
        if missing_rows := set(rows).difference(*(block_rows.tolist() for block_rows, _ in blocks)):
            for row, thumbnail in library.get_thumbnails(sorted(missing_rows)).items():
                blocks.append((np.array([row]), self.extract_features(self.decode_image(thumbnail))))
        index_by_row = {row: index for index, row in enumerate(row for part, _ in blocks for row in part.tolist())}
        if not (entries := [entry for entry in entries if entry.row in index_by_row]):
            return []
        indices = [index_by_row[entry.row] for entry in entries]
        features = {name: np.vstack([block[name] for _, block in blocks])[indices] for name in self.model.blocks}
        feedback, captures = [entry.feedback for entry in entries], [entry.capture for entry in entries]
        with self._time_stage("score"):
            vocabulary = self.get_vocabulary()
            annotations = build_annotations(vocabulary, features, options, feedback, captures)
            for index, entry in enumerate(entries if options.explain else ()):
                image = {block: vectors[index : index + 1] for block, vectors in features.items()}
                self._explainer.explain(annotations[index], vocabulary, image, entry.identity)
        return list(zip(entries, annotations, strict=True))


def limit_blas_threads() -> AbstractContextManager[object]:
    """Restrict BLAS to the calling thread. Its own threads busy-wait after each product, on the encoder's cores."""
    limits: AbstractContextManager[object] = threadpool_limits(1, user_api="blas")
    return limits
