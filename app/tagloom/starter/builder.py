"""Builds the stored vocabulary of an encoder from the word list. It uses no images."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tagloom.arrays import BoolArray, FloatArray, normalize_rows
from tagloom.starter.vocabulary import ScoringParameters, StarterMetadata

WORD_LIST_PATH = Path(__file__).with_name("vocabulary.toml")

_HUBNESS_NEIGHBOR_COUNT = 20
"""The hubness of a label is its mean cosine with this many nearest other labels."""


@dataclass(frozen=True)
class WordList:
    """The contents of `vocabulary.toml`."""

    concepts: list[str]
    tags: list[str]
    phrases: dict[str, list[str]]
    """For each label, concepts first, the phrases whose mean is its vector."""
    children: dict[str, list[str]]
    """For each broad label, the labels that imply it."""
    families: list[str]
    """The labels whose descendants compete with each other. A label in several families competes in the first."""
    everyday: list[str]
    ubiquitous: list[str]
    synonyms: dict[str, str]
    """Another name -> its label."""
    text_labels: list[str]
    """The labels that, with their descendants, can describe a picture of text."""
    parameters: Mapping[str, ScoringParameters]
    """By the name of the text encoder."""

    @cached_property
    def is_descendant(self) -> BoolArray:
        """Shape (labels, labels): whether the column's label implies the row's, directly or not."""
        columns = {name: column for column, name in enumerate(self.phrases)}

        def list_descendants(name: str) -> list[int]:
            return [
                item for child in self.children.get(name, ()) for item in (columns[child], *list_descendants(child))
            ]

        matrix = np.zeros((len(columns), len(columns)), dtype=bool)
        for name in self.children:
            matrix[columns[name], list_descendants(name)] = True
        return matrix


def read_word_list(path: Path = WORD_LIST_PATH) -> WordList:
    """Parse the word list. Every name in its hierarchy that is not a concept is a tag."""
    document = tomllib.loads(path.read_text(encoding="utf-8"))
    concepts, children = document["concepts"], document["hierarchy"]
    names = chain(children, *children.values(), *document["tags"].values())
    tags = sorted(set(names) - concepts.keys())
    phrases = concepts | {name: document["phrases"].get(name, [name]) for name in tags}
    parameters = {name: ScoringParameters(**values) for name, values in document["calibration"].items()}
    synonyms = {synonym: name for name, others in document["synonyms"].items() for synonym in others}
    return WordList(
        list(concepts),
        tags,
        phrases,
        children,
        document["families"],
        document["everyday"],
        document["ubiquitous"],
        synonyms,
        [*document["text_labels"], *document["tags"]["paper_and_screens"]],
        parameters,
    )


def build_tensors(word_list: WordList, vectors: FloatArray, parameters: ScoringParameters) -> dict[str, NDArray[Any]]:
    """The arrays of a `StarterVocabulary`, given one text vector for each label: (labels, embedding size)."""
    quantized = np.rint(127 * vectors / np.abs(vectors).max(axis=1, keepdims=True)).astype(np.int8)
    vectors, is_descendant = normalize_rows(quantized.astype(np.float32)), word_list.is_descendant
    cosines = vectors @ vectors.T
    hubness = np.sort(cosines, axis=1)[:, -_HUBNESS_NEIGHBOR_COUNT - 1 : -1].mean(axis=1)
    breadth = np.log1p(is_descendant.sum(axis=1))
    midpoints = parameters.midpoint - parameters.hubness_weight * hubness - parameters.breadth_weight * breadth

    family_roots = np.arange(len(vectors))
    for root in map(list(word_list.phrases).index, reversed(word_list.families)):
        family_roots[is_descendant[root]] = root

    # Labels of one family already compete, relatives never do, and concepts describe the scene beside any tag.
    look_alikes: Any = np.interp(cosines, [parameters.look_alike_cosine, 1], [0, parameters.look_alike_weight])
    look_alikes[is_descendant | is_descendant.T | (family_roots[:, None] == family_roots)] = 0
    look_alikes[: len(word_list.concepts)] = look_alikes[:, : len(word_list.concepts)] = 0

    metadata = StarterMetadata(
        concepts=word_list.concepts, tags=word_list.tags, parameters=parameters, synonyms=word_list.synonyms
    )
    is_text = np.isin(list(word_list.phrases), word_list.text_labels)
    return {
        "metadata": np.frombuffer(metadata.model_dump_json().encode(), np.uint8),
        "vectors": quantized,
        "biases": (-parameters.slope * midpoints).astype(np.float16),
        "hubness": hubness.astype(np.float16),
        "is_everyday": np.isin(list(word_list.phrases), word_list.everyday),
        "is_ubiquitous": np.isin(list(word_list.phrases), word_list.ubiquitous),
        "describes_text": is_text | is_descendant[is_text].any(axis=0),
        "lineage": np.array(np.nonzero(is_descendant), dtype=np.int16),
        "family_roots": family_roots.astype(np.int16),
        "look_alikes": np.array(np.nonzero(look_alikes), dtype=np.int16),
        "look_alike_weights": look_alikes[look_alikes > 0].astype(np.float16),
    }
