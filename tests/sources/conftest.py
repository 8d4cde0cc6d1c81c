import pytest

from tagloom.connectors.reading import read_source
from tests.support.sample_files import make_image


@pytest.fixture
def read_list(tmp_path):
    """Write a table or a COCO file beside `img/a.jpg`, `img/é.jpg` and `img/c.jpg`, and read it."""
    (tmp_path / "img").mkdir()
    for stem in "aéc":
        make_image(8, 8).save(tmp_path / f"img/{stem}.jpg")

    def write_and_read(content, name="labels.csv", **options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_source(tmp_path / name, **options)

    return write_and_read
