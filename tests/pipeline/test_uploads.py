"""The upload path of `tagloom.ingestion`."""

import io
import shutil

import pytest

import tagloom
from tagloom.ingestion.uploads import ingest_upload, prepare_upload
from tagloom.labels import Label
from tests.support.uploads import make_photo

XMP = (
    b'http://ns.adobe.com/xap/1.0/\0<x:xmpmeta xmlns:x="adobe:ns:meta/">'
    b'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:exif="http://ns.adobe.com/exif/1.0/" '
    b'exif:DateTimeOriginal="1970-01-02T00:00:00"><dc:subject><rdf:Bag><rdf:li>embedded</rdf:li></rdf:Bag></dc:subject>'
    b"</rdf:Description></rdf:RDF></x:xmpmeta>"
)


@pytest.fixture
def tagger(drawn_model, tmp_path):
    loaded = tagloom.load(shutil.copytree(drawn_model, tmp_path / "trained"))
    yield loaded
    loaded.repository.close()


def test_known_photo_is_not_encoded_again_and_its_metadata_is_read(tagger):
    photo = make_photo(0)
    edited = photo[:2] + b"\xff\xe1" + (len(XMP) + 2).to_bytes(2) + XMP + photo[2:]
    assert prepare_upload(tagger, photo).encoding is not None
    first = ingest_upload(tagger, photo)
    assert prepare_upload(tagger, edited).encoding is None

    entry = ingest_upload(tagger, io.BytesIO(edited), id="edited", labels=[Label("tag", "given")])
    assert (entry.identity, sorted(entry.tags)) == (first.identity, ["embedded", "given"])
    assert (entry.capture.taken_at, entry.width, entry.byte_count) == (86_400, 256, len(edited))
    assert ingest_upload(tagger, edited, id="edited", read_keywords=False).tags == []
    assert ingest_upload(tagger, edited, id="edited", taken_at=5.0).capture.taken_at == 5
