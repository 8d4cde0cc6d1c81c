"""Creates the sample of a new format version: `python -m tests.formats.freeze tests/formats/N`.

Run it once, when that version is released. A sample is never regenerated.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tagloom.model import METHODS
from tagloom.repository import ModelRepository
from tagloom.repository.transfer import create_backup
from tagloom_training.demo import draw_picture
from tagloom_training.pipeline import train
from tests.support.sample_files import make_xmp, save_to_bytes
from tests.support.server import run_tagloom

UPLOAD_SEED = 99
DELETED_ID = "images/0003.jpg"
VOCABULARY = "label,id,synonyms,threshold\nTransport|kite,t1,glider,0.6\nballoon,t2,,\n"
ROUTES = [
    "/annotations/images/0004.jpg?explain=true&label=kite&label=balloon",
    "/images",
    "/history",
    "/model",
    "/audit",
    "/similar?id=upload&top_k=3",
    "/similar?id=upload&top_k=3&space=latent",
    "/annotations/images/0001.jpg?tag=sand",
    "/annotations/images/0023.jpg?top_k=30",
    *(f"/annotations/images/0002.jpg?method={method}&top_k=5" for method in METHODS),
]


def draw_photos(directory):
    """Four events with capture times and positions. Each has a place keyword, and its last photo has no keywords."""
    (directory / "images").mkdir(parents=True)
    for index in range(24):
        image, tags, _ = draw_picture(index)
        event, position = divmod(index, 6)
        exif = image.getexif()
        exif.get_ifd(0x8769)[0x9003] = f"2020:0{event + 1}:01 12:{5 * position:02}:00"
        exif.get_ifd(0x8825).update({1: "N", 2: (40.0 + event, 0.0, 0.0), 3: "E", 4: (10.0, 0.0, 0.0)})
        keywords = {"xmp": make_xmp(dc_subject=[*tags, f"Place {event}"])} if position < 5 else {}
        image.resize((128, 96)).save(directory / f"images/{index:04}.jpg", exif=exif, **keywords)


def freeze_sample(output_directory, scratch_directory):
    """Two versions, the last with the default features; a source, an upload, edits, terms, a deletion and sidecars."""
    photos, model = scratch_directory / "photos", scratch_directory / "model"
    draw_photos(photos)
    train(photos, model, features="color,edge")
    with run_tagloom(model) as server:
        upload = {"file": save_to_bytes(draw_picture(UPLOAD_SEED)[0], "JPEG")}
        for response in (
            server.client.post("/images", files=upload, data={"id": "upload", "tag": ["sand", "été"]}),
            server.client.post("/feedback", json={"id": "images/0000.jpg", "accept": ["taught"], "reject": ["sea"]}),
            server.client.post("/labels/rename", json={"from": "grass", "to": "Plants|lawn"}),
            server.client.put("/vocabulary", content=VOCABULARY, headers={"Content-Type": "text/csv"}),
            server.client.delete(f"/images/{DELETED_ID}"),
        ):
            response.raise_for_status()
    train(None, model, features="color,edge,siglip2,tokens", force=True)
    command = ["write", photos / "images/0022.jpg", photos / "images/0023.jpg", "--model", model, "--min-precision=0"]
    subprocess.run([sys.executable, "-m", "tagloom", *command], check=True)
    shutil.copytree(photos, output_directory / "photos")
    with ModelRepository.open(model) as repository:
        create_backup(repository, output_directory / "model")
    with run_tagloom(model) as server:
        answers = {route: server.client.get(route).raise_for_status().json() for route in ROUTES}
    (output_directory / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        freeze_sample(Path(sys.argv[1]), Path(name))
