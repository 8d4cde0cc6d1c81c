"""`python -m tagloom.starter` rebuilds the stored vocabularies after an edit to the word list.

A stored vector is reused if its label is a single word or phrase. `--encode-all` encodes every label again, which is
necessary after a change to a text tower, its prompts or its text space.
"""

import argparse

import numpy as np
from safetensors.numpy import save

from tagloom.atomic_io import write_atomically
from tagloom.encoders import ENCODERS, EncoderSpec
from tagloom.starter.builder import WordList, build_tensors, read_word_list
from tagloom.starter.vocabulary import get_vocabulary_path, load_starter_vocabulary


def rebuild_vocabulary(word_list: WordList, encoder: EncoderSpec, *, encode_all: bool = False) -> None:
    """Replace the vocabulary file of the text tower of `encoder`."""
    vectors = {}
    if not encode_all:
        stored = load_starter_vocabulary(encoder)
        vectors = {
            label.name: vector
            for label, vector in zip(stored.labels, stored.vectors, strict=True)
            if word_list.phrases.get(label.name) == [label.name]
        }
    missing = {name: phrases for name, phrases in word_list.phrases.items() if name not in vectors}
    phrases = [phrase for label_phrases in missing.values() for phrase in label_phrases]
    embeddings = dict(zip(phrases, encoder.text.encode_texts(phrases), strict=True))
    vectors |= {name: np.mean([embeddings[phrase] for phrase in missing[name]], axis=0) for name in missing}

    matrix = np.array([vectors[name] for name in word_list.phrases])
    path = get_vocabulary_path(encoder)
    write_atomically(path, save(build_tensors(word_list, matrix, word_list.parameters[encoder.text.name])), mode=None)
    print(f"Wrote {len(matrix):,} labels to {path}; {len(missing):,} were encoded.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tagloom.starter", description=__doc__)
    parser.add_argument("--encode-all", action="store_true", help="Reuse no stored vector.")
    parser.add_argument("--fit-token-space", action="store_true", help="Also fit the tokens' projection to the words.")
    arguments = parser.parse_args()
    word_list = read_word_list()
    for encoder in {encoder.text.name: encoder for encoder in ENCODERS.values()}.values():
        rebuild_vocabulary(word_list, encoder, encode_all=arguments.encode_all)
        if arguments.fit_token_space and encoder.tokens:
            encoder.tokens.token_format.write_projection(load_starter_vocabulary(encoder).vectors)


if __name__ == "__main__":
    main()
