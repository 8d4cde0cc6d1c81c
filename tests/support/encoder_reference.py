"""The inputs of `encoder_reference.safetensors`, which holds their fp32 embeddings as `transformers` computes them.

To regenerate it, run `python -m tests.support.encoder_reference` in a separate environment that has torch,
transformers, sentencepiece, protobuf, Pillow and scikit-learn. This module imports nothing from tagloom.
"""

from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save
from sklearn.datasets import load_sample_image

REFERENCE_PATH = Path(__file__).with_suffix(".safetensors")
REVISIONS = {
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
}
TEXTS = (
    "this is a photo of beach.",
    "two dogs, one red ball & a child's bicycle",
    "blühende kirschbäume an der straße",
    "закат над морем",
    "雪山下的寺庙",
    "桜の花",
    " ".join(["a very long caption"] * 30),  # Truncated to 63 tokens.
)


def load_images() -> list[Image.Image]:
    """Return scikit-learn's two sample photos (from Flickr, CC BY 2.0), and a crop of each."""
    temple, flower = (Image.fromarray(load_sample_image(name)) for name in ("china.jpg", "flower.jpg"))
    return [temple, flower, temple.crop((340, 140, 640, 427)), flower.crop((200, 100, 360, 340))]


def draw_patterns() -> list[Image.Image]:
    """Return the four images whose mean embedding is an encoder's reference vector."""
    y, x = np.mgrid[:224, :224].astype(np.uint8)
    return [Image.fromarray(np.rot90(np.dstack([x ^ y, x | y, x & y]), turns)) for turns in range(4)]


def write_reference() -> None:
    import torch  # type: ignore[import-not-found]
    from transformers import AutoModel, AutoProcessor  # type: ignore[import-not-found]

    arrays = {}
    for repository, revision in REVISIONS.items():
        processor = AutoProcessor.from_pretrained(repository, revision=revision)
        inputs = processor(
            text=list(TEXTS),
            images=load_images() + draw_patterns(),
            padding="max_length",
            max_length=64,
            truncation=True,
            return_tensors="pt",
        )
        with torch.inference_mode():
            outputs = AutoModel.from_pretrained(repository, revision=revision)(inputs.input_ids, inputs.pixel_values)
        image_embeddings = outputs.image_embeds.numpy().astype(np.float16)
        arrays[f"{repository}/images"], arrays[f"{repository}/patterns"] = np.split(image_embeddings, [-4])
        arrays[f"{repository}/texts"] = outputs.text_embeds.numpy().astype(np.float16)
    REFERENCE_PATH.write_bytes(save(arrays))


if __name__ == "__main__":
    write_reference()
