import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tagloom.encoders import DEFAULT_ENCODER, ENCODERS, get_encoder
from tagloom.errors import EncoderError, UsageError
from tagloom.features import FeatureExtractor, get_block_size, get_extractor_key, parse_blocks
from tests.support.sample_files import make_image

BLOCK = DEFAULT_ENCODER.name
WRONG_REFERENCE = [768**-0.5] * 768


def test_block_lists_are_canonicalized():
    assert parse_blocks(" SigLIP2, edge,color,edge,") == ("color", "edge", "siglip2")
    assert parse_blocks(["classic"]) == ("color", "edge", "correlogram", "texture", "moments")


@pytest.mark.parametrize(("names", "message"), [("color,colour", "'colour'"), (" , ", "No feature block")])
def test_an_invalid_block_list_error_names_the_choices(names, message):
    with pytest.raises(UsageError, match=f"{message}.*correlogram.*siglip2-fast"):
        parse_blocks(names)


def test_two_encoders_are_rejected():
    with pytest.raises(UsageError, match="siglip2 and siglip2-fast"):
        parse_blocks("color,siglip2-fast,siglip2")


def test_classic_blocks_have_no_encoder():
    assert get_encoder(parse_blocks("classic")) is None
    assert FeatureExtractor(["color"]).get_reference_vector() is None


def test_stored_keys_are_distinct_and_released_keys_are_unchanged():
    assert len({get_extractor_key(name) for name in ENCODERS}) == len(ENCODERS)
    assert get_extractor_key("siglip") == "google/siglip-base-patch16-224@7fd15f0-int8-1"
    assert get_extractor_key("color") == "color-1"


@pytest.mark.parametrize(("size", "color"), [((1, 1), "black"), ((22, 3), "white"), ((640, 480), "teal")])
def test_a_uniform_image_gives_finite_features(encoder, size, color):
    extractor = FeatureExtractor(["classic", encoder.name])
    features = extractor.extract(Image.new("RGB", size, color))
    assert {name: rows.shape for name, rows in features.items()} == {
        name: (1, get_block_size(name)) for name in extractor.blocks
    }
    assert all(rows.dtype == np.float32 and np.isfinite(rows).all() for rows in features.values())
    assert np.linalg.norm(features[encoder.name]) == pytest.approx(1, abs=1e-5)


def test_concurrent_extraction_is_bit_identical(extractor):
    images = [make_image(320, 240, seed, grain=12) for seed in range(6)]
    expected = [extractor.extract(image) for image in images]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(extractor.extract, images)), expected)


@pytest.mark.parametrize("reference", [[], [1.0] * 512, [float("nan")] * 768, WRONG_REFERENCE])
def test_an_invalid_reference_vector_is_rejected(reference):
    with pytest.raises(EncoderError, match="reference vector"):
        FeatureExtractor([BLOCK], reference=reference)


def test_only_an_encoders_own_reference_vector_is_accepted(encoder):
    FeatureExtractor([encoder.name], reference=encoder.get_reference_vector())
    for other_name in ENCODERS.keys() - {encoder.name}:
        with pytest.raises(EncoderError, match="reference vector"):
            FeatureExtractor([other_name], reference=encoder.get_reference_vector())


def test_a_lazy_extractor_checks_the_reference_at_its_first_image():
    extractor = FeatureExtractor([BLOCK], reference=WRONG_REFERENCE, lazy=True)
    assert extractor.get_reference_vector() == WRONG_REFERENCE
    with pytest.raises(EncoderError, match="reference vector"):
        extractor.extract(make_image(64, 48))


def test_a_pickle_is_small_and_gives_the_same_features(extractor):
    pickled, image = pickle.dumps(extractor), make_image(64, 48)
    assert len(pickled) < 10_000
    np.testing.assert_equal(pickle.loads(pickled).extract(image), extractor.extract(image))
