"""`write` and `undo` over many photos. A photo that fails is reported, and the others continue."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import batched
from pathlib import Path

from tagloom.annotation.tagger import PhotoInputs, Tagger, limit_blas_threads
from tagloom.connectors.files.keywords import PhotoKeywords
from tagloom.connectors.files.photo_tools import Tool
from tagloom.connectors.files.target import PhotoResult, SidecarWriter
from tagloom.cpus import get_cpu_count
from tagloom.errors import TagloomError
from tagloom.images import Photo
from tagloom.repository import ModelRepository
from tagloom.writing.policy import WritePolicy
from tagloom.writing.skip_cache import CompletedPhotos, PhotoLoader, get_stamps

# Scoring reads all the weights once per batch. More photos per batch would delay the first results for little gain.
_PHOTOS_PER_BATCH = 64


def write_photos(
    photos: Iterable[Photo],
    tagger: Tagger,
    policy: WritePolicy,
    *,
    tool: Tool | None = None,
    embed: bool = False,
    dry_run: bool = False,
    reset: bool = False,
    encoding: str | None = None,
    darktable_library: Path | None = None,
) -> Iterator[PhotoResult]:
    """Write the labels that `policy` selects, and yield the result for each photo in order.

    A photo that the library knows is not decoded; the others are encoded on every core. The options are those of
    `SidecarWriter`. Raises `UsageError`, before any file is changed, if the run cannot work.
    """
    writer = SidecarWriter(
        tagger.repository,
        tool=tool,
        embed=embed,
        dry_run=dry_run,
        reset=reset,
        encoding=encoding,
        rename=policy.rename_keyword,
        darktable_library=darktable_library,
    )
    with writer, limit_blas_threads(), ThreadPoolExecutor(get_cpu_count()) as pool:
        writer.check_library()
        loader = PhotoLoader(tagger, pool, dry_run=dry_run)
        options = (policy.checksum, tool, embed, reset, encoding)
        completed = CompletedPhotos(tagger.repository, writer, options, dry_run=dry_run)
        for batch in batched(photos, _PHOTOS_PER_BATCH, strict=False):
            results = {photo: PhotoResult(photo) for photo in batch if completed.contains(photo)}
            pending = [photo for photo in batch if photo not in results]
            stamps = {photo: get_stamps(photo) for photo in pending}
            loaded: dict[Photo, tuple[PhotoKeywords, PhotoInputs]] = {}
            for photo, inputs in zip(pending, loader.load_photos(pending), strict=True):
                if isinstance(inputs, TagloomError):
                    results[photo] = PhotoResult(photo, error=str(inputs))
                    continue
                keywords = writer.read_keywords(photo, inputs.fingerprint.identity if inputs.fingerprint else None)
                loaded[photo] = keywords, replace(inputs, capture=keywords.capture)
                if reset and keywords.record.removed:
                    loaded[photo] = keywords, _withdraw_rejections(tagger.repository, *loaded[photo], dry_run=dry_run)
            selections = dict(zip(loaded, policy.select_for_photos([item[1] for item in loaded.values()]), strict=True))
            for photo in batch:
                if photo not in results:
                    results[photo] = writer.write(loaded[photo][0], *selections[photo])
                    completed.add(results[photo], loaded[photo][1], stamps[photo])
                yield results[photo]
        completed.save()
        loader.finish()


def undo_photos(
    photos: Iterable[Photo], model_directory: Path | None, *, dry_run: bool = False, encoding: str | None = None
) -> Iterator[PhotoResult]:
    """Take out what `write` added, and yield the result for each photo in order.

    Args:
        photos: The photos.
        model_directory: The model directory that wrote, for files without a marker; None for the default one.
            A file with a marker is undone with the model directory that the marker names, if that still exists.
        dry_run: Whether to change nothing.
        encoding: The encoding of EXIF and IPTC text that is not UTF-8.
    """
    with ExitStack() as resources:

        def open_writer(repository: ModelRepository) -> SidecarWriter:
            return resources.enter_context(SidecarWriter(repository, dry_run=dry_run, encoding=encoding))

        default_repository = resources.enter_context(ModelRepository.open(model_directory))
        default_writer = open_writer(default_repository)
        writers: dict[str | None, SidecarWriter] = {None: default_writer}
        for photo in photos:
            if not photo.path.is_file():
                yield PhotoResult(photo, error="there is no such file")
                continue
            keywords = default_writer.read_keywords(photo)
            library = next((file.marker.library for file in keywords.files if file.marker), None) or None
            if library and library not in writers:
                writers[library] = default_writer
                # The directory may have moved, or be on another machine. A marker never causes one to be created.
                with suppress(TagloomError, OSError, RuntimeError, ValueError):
                    path = Path(library).expanduser()
                    if path.resolve() != default_repository.path.resolve():
                        repository = resources.enter_context(ModelRepository.open(path))
                        writers[library] = open_writer(repository) if repository.has_library else default_writer
            writer = writers[library]
            if writer is default_writer:
                yield writer.undo(keywords)
            else:
                result = writer.undo(writer.read_keywords(photo, keywords.identity))
                default_writer.update_record(keywords, result.changes)
                yield result


def _withdraw_rejections(
    repository: ModelRepository, keywords: PhotoKeywords, inputs: PhotoInputs, *, dry_run: bool
) -> PhotoInputs:
    """Return `inputs` without the rejections that training derived from the labels that the user removed."""
    if dry_run or not keywords.identity:
        removed = keywords.record.removed
        feedback = {label: value for label, value in inputs.feedback.items() if value or label.levels not in removed}
        return replace(inputs, feedback=feedback)
    repository.library.withdraw_source_rejections([keywords.identity])
    return replace(inputs, feedback=repository.get_feedback(keywords.identity))
