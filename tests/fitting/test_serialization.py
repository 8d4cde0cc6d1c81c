import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from tagloom.atomic_io import compute_checksum
from tagloom.errors import ModelError
from tagloom.model import load_model


@pytest.fixture
def version(drawn_model, tmp_path):
    return shutil.copytree(next(drawn_model.rglob("manifest.json")).parent, tmp_path / "version")


def edit_manifest(version, change):
    document = json.loads((version / "manifest.json").read_text())
    change(document)
    (version / "manifest.json").write_text(json.dumps(document))


@pytest.mark.parametrize("name", ["manifest.json", "weights.safetensors"])
@pytest.mark.parametrize("keep", [None, 0, 500])
def test_a_missing_empty_or_cut_file_is_named(version, name, keep):
    path = version / name
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ModelError, match=f"damaged.*{name}"):
        load_model(version)


def test_one_changed_bit_of_the_weights_is_noticed(version):
    data = bytearray((version / "weights.safetensors").read_bytes())
    data[-100] ^= 1
    (version / "weights.safetensors").write_bytes(data)
    with pytest.raises(ModelError, match="checksum"):
        load_model(version)


def test_a_manifest_that_lost_a_label_is_refused(version):
    edit_manifest(version, lambda document: document["labels"].pop(0))
    with pytest.raises(ModelError, match="does not describe the weights"):
        load_model(version)


def test_a_newer_format_is_refused_with_both_numbers(version):
    edit_manifest(version, lambda document: document.update(format_version=99, card=None))
    with pytest.raises(ModelError, match=r"newer format, version 99.*up to version 3"):
        load_model(version)


@pytest.mark.parametrize(
    "get_record",
    [lambda d: d["card"], lambda d: d["labels"][0], lambda d: d["parameters"]["weights.safetensors"]],
    ids=["card", "label", "parameters"],
)
def test_every_manifest_key_is_required_and_an_unknown_key_is_an_error(version, get_record):
    original = (version / "manifest.json").read_text()
    for key in list(get_record(json.loads(original)))[:12]:
        edit_manifest(version, lambda document, key=key: get_record(document).pop(key))
        with pytest.raises(ModelError, match=f"missing key.*{key}"):
            load_model(version)
        (version / "manifest.json").write_text(original)
    edit_manifest(version, lambda document: get_record(document).update(surplus=1))
    with pytest.raises(ModelError, match="unknown key 'surplus'"):
        load_model(version)


def test_a_renamed_tensor_is_an_error(version):
    arrays = load_file(version / "weights.safetensors")
    arrays["ensemble.novelty.renamed"] = arrays.pop("ensemble.novelty.references")
    save_file(arrays, version / "weights.safetensors")
    checksum = compute_checksum(version / "weights.safetensors")
    edit_manifest(version, lambda document: document["checksums"].update({"weights.safetensors": checksum}))
    with pytest.raises(ModelError, match=r"missing key 'ensemble\.novelty\.references'"):
        load_model(version)


def test_the_manifest_records_the_stacker_inputs_and_the_scoring_constants(version):
    parameters = json.loads((version / "manifest.json").read_text())["parameters"]["weights.safetensors"]
    assert "mpmf:logit" in parameters["ensemble.calibrations.tag.networks.blend.inputs"]
    assert parameters["ensemble.base.scorers.mpmf.fold_in_steps"] > 0
