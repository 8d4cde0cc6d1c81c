"""Training a version without serving it, comparing it, and activating it."""

import json
from collections import Counter

import pytest

from tagloom.annotation.ranking import compute_accepted
from tagloom.cli import main
from tagloom.client import Client
from tagloom.errors import ConflictError, NotFoundError
from tagloom.repository import ModelRepository
from tagloom.repository.state import VersionHistory
from tests.support.server import run_tagloom


def count_accepted(repository, version):
    model, counts = repository.load_model(version), Counter()
    for rows, features in repository.library.iter_features(model.manifest.extractors):
        scores = model.predict_scores(features, captures=repository.library.get_capture_metadata(rows))
        counts.update(
            dict(zip((card.name for card in model.labels), compute_accepted(model, scores).sum(axis=0), strict=True))
        )
    return counts


def run_versions_command(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["versions", *map(str, arguments)])
    assert stopped.value.code == 0
    return capsys.readouterr().out


def test_a_wrong_bulk_edit_shows_before_it_is_served(copy_model, photo, capsys):
    path = copy_model()
    with run_tagloom(path) as server, Client(server.url) as client, ModelRepository.open(path) as repository:
        first = client.get_model().version
        edited_ids = [image.id for image in client.iter_images(with_tag="sea", without_tag="snow")]
        client.give_feedback(edited_ids, accept="snow")
        second = client.train_model(activate=False).version
        assert [(item.version, item.current, item.served) for item in client.list_versions()] == [
            (second, False, False),
            (first, True, True),
        ]
        assert client.annotate(photo).model == client.get_state().model == first

        comparison = client.compare_versions()
        assert (comparison.from_version, comparison.to_version, comparison.image_count) == (first, second, 120)
        change = comparison.labels[0]
        assert change.label == "snow"
        assert change.gained_count - change.lost_count == change.to_count - change.from_count > len(edited_ids) / 2
        assert len(set(change.gained_ids) & set(edited_ids)) == 12
        assert change.from_quality.examples == change.to_quality.examples > 0
        assert comparison.held_out.from_mean_average_precision > 0.5
        assert {item.label: item.from_count for item in comparison.labels} == count_accepted(repository, first)
        assert {item.label: item.to_count for item in comparison.labels} == count_accepted(repository, second)
        assert client.compare_versions(second, first, top_k=1).labels[0].lost_ids == change.gained_ids
        assert client.compare_versions(id_prefix="images/000").image_count == 10
        assert not any(item.gained_count + item.lost_count for item in client.compare_versions(first, first).labels)

        assert json.loads(run_versions_command(capsys, "compare", "--model", path, "--json")) == comparison.model_dump(
            mode="json"
        )
        assert run_versions_command(capsys, "--model", path, "compare").splitlines()[3].startswith("snow ")
        assert run_versions_command(capsys, "--model", path).splitlines()[1].startswith(f"* {first}")

        client.rename_label("snow", "ice")
        assert client.compare_versions(top_k=1).labels == [change.model_copy(update={"label": "ice"})]

        for version in second, second, first:
            assert client.activate_version(version, wait=False).served
            assert client.annotate(photo).model == repository.get_current_version() == version
        for action in lambda: client.activate_version("20200101-000000"), lambda: client.compare_versions("../x"):
            with pytest.raises(NotFoundError, match=first):
                action()

        (repository.version_store.get_version_directory(second) / "weights.safetensors").write_bytes(b"damaged")
        for action in lambda: client.activate_version(second), lambda: client.compare_versions(first, second):
            with pytest.raises(ConflictError, match="damaged"):
                action()
        assert client.annotate(photo).model == repository.get_current_version() == first
        assert "damaged" in run_versions_command(capsys, "list", "--model", path)


def test_a_rollback_never_selects_a_version_that_was_not_served():
    served, *candidates = (f"20270101-00000{index}" for index in range(5))
    history = VersionHistory(versions=(served,))
    for version in candidates:
        history = history.append_version(version, set(), activate=False)
    assert (history.current, history.rolled_back) == (served, tuple(candidates[1:]))
    assert history.select_version(candidates[-1]).versions == (served, candidates[-1])


def test_images_without_the_features_of_one_version_are_left_out(copy_model, capsys):
    assert run_versions_command(capsys, "compare", "--model", copy_model(), "--from", "starter").splitlines()[1] == (
        "120 images are left out: they lack the features of one version."
    )
