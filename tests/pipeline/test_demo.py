from tagloom.model import METHODS
from tagloom_training.demo.__main__ import main


def test_every_method_labels_the_test_image(capsys):
    main()
    expected, *answers = capsys.readouterr().out.split("A new picture shows: ")[1].splitlines()
    assert [answer.split()[0] for answer in answers] == list(METHODS)
    for answer in answers:
        assert all(label in answer for label in expected.split(", "))
