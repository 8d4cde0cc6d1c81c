import json
from collections import Counter

import pytest

from tagloom.cli import main
from tagloom.search import Finder
from tagloom_training.demo import draw_picture

UNLIMITED = 10**9


def draw_with_tags(*tags):
    return next(picture for picture, matches, _ in map(draw_picture, range(6_000_000, 6_000_999)) if matches == [*tags])


def get_pairs(items):
    return [(item.id, item.label) for item in items]


def test_the_audit_finds_a_wrong_and_a_missing_tag_until_feedback_settles_them(finder, repository, add_image):
    add_image("mistaken", draw_with_tags("grass"), ["grass", "snow"])
    add_image("incomplete", draw_with_tags("sea", "balloon"), ["balloon"])
    add_image("unknown", draw_with_tags("sand"))
    assert get_pairs(finder.audit(1, finding="wrong")) == [("mistaken", "snow")]
    missing = get_pairs(finder.audit(UNLIMITED, finding="missing"))
    assert ("incomplete", "sea") in missing
    assert "unknown" not in dict(missing)

    repository.library.add_feedback("mistaken", ["snow"], [])
    repository.library.add_feedback("incomplete", [], ["sea"])
    assert not {("mistaken", "snow"), ("incomplete", "sea")} & set(get_pairs(finder.audit(UNLIMITED)))


def test_the_audit_can_rank_every_given_label(finder, repository):
    findings = finder.audit(UNLIMITED)
    entries = repository.library.get_page(limit=1000).entries
    given = [(entry.id, label.name) for entry in entries for label in entry.labels]
    assert sorted(get_pairs(one for one in findings if one.finding == "wrong")) == sorted(given)
    scores = [finding.score for finding in findings]
    assert scores == sorted(scores, reverse=True)
    assert [finding.score for finding in finder.audit(7)] == scores[:7]
    assert len(finder.audit(UNLIMITED, min_score=scores[7])) == sum(score >= scores[7] for score in scores)


def test_the_audit_command_prints_json_lines(repository, add_image, capsys):
    add_image("mistaken", draw_with_tags("grass"), ["grass", "snow"])
    with pytest.raises(SystemExit, match="0"):
        main(["audit", "--model", str(repository.path), "--top-k", "3", "--finding", "wrong", "--json"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len(lines) == 3
    assert lines[0] == {"id": "mistaken", "label": "snow", "finding": "wrong", "score": pytest.approx(0.75, abs=0.25)}


def test_review_never_asks_what_is_known_or_asks_twice(finder, repository, add_image):
    for copy in "ab":
        add_image(f"copy/{copy}", draw_with_tags("sand", "tree"))
    questions = finder.review(UNLIMITED)
    assert len(set(get_pairs(questions))) == len(questions)
    assert max(Counter(one.label for one in questions if one.id.startswith("copy/")).values()) == 1
    assert not any(
        one.label in [label.name for label in repository.library.get_entry(one.id).labels] for one in questions
    )

    first, second = finder.review(2)
    repository.library.add_feedback(first.id, [first.label], [], first.kind)
    repository.library.add_feedback(second.id, [], [second.label], second.kind)
    assert not set(get_pairs([first, second])) & set(get_pairs(finder.review(UNLIMITED)))


def test_review_spreads_its_questions_over_the_labels(repository, model, add_image):
    for number in range(30):
        add_image(f"new/{number}", draw_picture(8_000_000 + number)[0])
    assert len({question.label for question in Finder(repository, model).review(12)}) >= 3
