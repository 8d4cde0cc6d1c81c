"""The int8 graphs against the fp32 embeddings that `transformers` computes from the same checkpoints."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tagloom.encoders import ENCODERS
from tagloom.encoders.spec import ImageEncoding, compute_reference_vector
from tagloom.errors import EncoderError
from tagloom.progress import ignore_progress
from tests.support.encoder_reference import REFERENCE_PATH, TEXTS, draw_patterns, load_images

MIN_IMAGE_COSINES = {"siglip": 0.99, "siglip2": 0.98, "siglip2-fast": 0.89}
MIN_TEXT_COSINE = 0.995


def load_expected(encoder, group):
    return load_file(REFERENCE_PATH)[f"{encoder.image.checkpoint.repository}/{group}"].astype(np.float32)


def test_image_embeddings_match_transformers(encoder):
    encode = encoder.image.load(ignore_progress)
    cosines = np.array([encode(image).embedding for image in load_images()]) @ load_expected(encoder, "images").T
    assert cosines.diagonal().min() > MIN_IMAGE_COSINES[encoder.name]
    assert cosines.argmax(axis=1).tolist() == list(range(len(cosines)))


@pytest.mark.parametrize("name", {encoder.text: name for name, encoder in reversed(ENCODERS.items())}.values())
def test_text_embeddings_match_transformers(name):
    encode = ENCODERS[name].text.tower.load()
    cosines = np.vecdot([encode(text) for text in TEXTS], load_expected(ENCODERS[name], "texts"))
    assert cosines.min() > MIN_TEXT_COSINE


def test_the_fp32_reference_vector_is_rejected(encoder):
    patterns = [image.tobytes() for image in draw_patterns()]
    embeddings = dict(zip(patterns, load_expected(encoder, "patterns"), strict=True))
    reference = compute_reference_vector(lambda image: ImageEncoding(embeddings[image.tobytes()]))
    with pytest.raises(EncoderError, match="reference vector"):
        encoder.check_reference_vector(reference)
