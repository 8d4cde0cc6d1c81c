"""Phrases -> embeddings that are comparable with images and across labels, and zero-shot probabilities from them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Protocol, Self

import numpy as np
from safetensors.numpy import load_file, save

from tagloom.arrays import FloatArray, normalize_rows, sigmoid
from tagloom.atomic_io import write_atomically
from tagloom.cpus import get_cpu_count
from tagloom.labels import LabelKind, fold_text

MAX_CACHED_TEXTS = 16_384
"""48 MB of 768-dimensional embeddings."""

_VARIANCE_FLOOR = 0.002
"""Whitening leaves directions with less variance than this nearly unchanged."""


class TextTower(Protocol):
    """A description of a text model."""

    @property
    def key(self) -> str:
        """Changes whenever the output for any text does."""

    def load(self) -> Callable[[str], FloatArray]:
        """Return the process's instance of the model: a thread-safe function from a text to its unit vector."""


@dataclass(frozen=True)
class TextSpace:
    """`normalize((output - mean) @ whitening)`.

    A text tower's outputs share one large component and a few strong directions that say little about the subject.
    Removing them makes cosines comparable across labels. They are measured on words alone, without images.
    """

    mean: FloatArray
    whitening: FloatArray

    @classmethod
    def fit(cls, outputs: FloatArray) -> Self:
        """Measure the space on the tower's `outputs` (phrases x embedding size) for many prompted words."""
        variances, directions = np.linalg.eigh(np.cov(outputs.T))
        return cls(outputs.mean(axis=0), directions / np.sqrt(1 + variances / _VARIANCE_FLOOR) @ directions.T)

    def save(self, path: Path) -> None:
        arrays: dict[str, FloatArray] = {
            "mean": self.mean.astype(np.float32),
            "whitening": self.whitening.astype(np.float16),
        }
        write_atomically(path, save(arrays), mode=None)

    def project(self, output: FloatArray) -> FloatArray:
        """Map one output of the tower to its embedding."""
        # `@` would wake the BLAS threads, which then spin on the cores that the tower is using.
        return normalize_rows(np.einsum("i,ij->j", output - self.mean, self.whitening))

    def compute_typicality(self, output: FloatArray) -> float:
        """Return the cosine between `output` and the mean output."""
        return float(output @ normalize_rows(self.mean))


@dataclass(frozen=True, eq=False)
class TextEncoder:
    """A text tower with its prompts, text space and zero-shot calibration. Thread-safe.

    Attributes:
        name: A short name for files that hold embeddings of this encoder.
        tower: The model. It is loaded at the first phrase that is not cached.
        prompts: Templates for a phrase. The tower's outputs for them are averaged.
        fallback_prompt: Tried when that average is below `min_typicality`, where it matches no image.
        space_path: The stored `TextSpace`, or `None` to use the tower's outputs as they are.
        slope: The gain from a cosine to log-odds.
        midpoints: By label kind, the cosine at which a label is as likely as not.
    """

    name: str
    tower: TextTower
    prompts: tuple[str, ...]
    slope: float
    midpoints: Mapping[LabelKind, float]
    space_path: Path | None = None
    fallback_prompt: str = "{}"
    min_typicality: float = -1.0
    _cache: OrderedDict[str, FloatArray] = field(default_factory=OrderedDict, init=False, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, repr=False)

    @cached_property
    def space(self) -> TextSpace | None:
        if self.space_path is None:
            return None
        arrays = load_file(self.space_path)
        return TextSpace(arrays["mean"], arrays["whitening"].astype(np.float32))

    def encode_texts(self, texts: Iterable[str], *, thread_count: int | None = None) -> FloatArray:
        """Return texts x embedding size: a unit row for each label name or phrase, independent of the other texts.

        Args:
            texts: At least one phrase. Case and white space are ignored.
            thread_count: How many uncached texts run at once, each on one core. By default, the CPU count.
        """
        phrases = [fold_text(text) for text in texts]
        distinct_phrases = list(dict.fromkeys(phrases))
        with ThreadPoolExecutor(thread_count or get_cpu_count()) as pool:
            embeddings = dict(zip(distinct_phrases, pool.map(self._encode_phrase, distinct_phrases), strict=True))
        return np.array([embeddings[phrase] for phrase in phrases], dtype=np.float32)

    def find_uncached_texts(self, texts: Iterable[str]) -> list[str]:
        """Return those of `texts` for which `encode_texts` would run the tower."""
        return [text for text in texts if fold_text(text) not in self._cache]

    def compute_probabilities(self, images: FloatArray, texts: FloatArray, kind: LabelKind) -> FloatArray:
        """Return images x texts: the probability that each label applies, from the two sets of embeddings.

        The checkpoint's own sigmoid estimates whether a text is the caption, and gives a correct word a few percent.
        """
        return sigmoid(self.slope * (images @ texts.T - self.midpoints[kind]))

    def run_prompts(self, phrase: str) -> FloatArray:
        """Return the tower's mean output for `phrase` in each prompt: the input of `TextSpace`."""
        output: FloatArray = np.mean([self.tower.load()(prompt.format(phrase)) for prompt in self.prompts], axis=0)
        return output

    def _encode_phrase(self, phrase: str) -> FloatArray:
        with self._lock:
            if phrase in self._cache:
                self._cache.move_to_end(phrase)
                return self._cache[phrase]
        embedding = self.run_prompts(phrase)
        if space := self.space:
            if space.compute_typicality(embedding) < self.min_typicality:
                fallback = self.tower.load()(self.fallback_prompt.format(phrase))
                embedding = max(embedding, fallback, key=space.compute_typicality)
            embedding = space.project(embedding)
        else:
            embedding = normalize_rows(embedding)
        with self._lock:
            self._cache[phrase] = embedding
            if len(self._cache) > MAX_CACHED_TEXTS:
                self._cache.popitem(last=False)
        return embedding
