from contextlib import closing
from urllib.parse import urlencode

from tagloom.limits import MAX_LABELS_PER_REQUEST
from tagloom_training.demo import draw_picture
from tests.support.http import begin_upload, get_detail, get_metric, make_jpeg, wait_until
from tests.support.server import run_tagloom


def test_the_starter_answers_at_once_and_its_library_trains_it_into_the_users_own_model(tmp_path, photo):
    with run_tagloom(env={"XDG_DATA_HOME": str(tmp_path), "TAGLOOM_RELOAD_SECONDS": "0.05"}) as server:
        client = server.client

        def run_training():
            assert client.post("/train").status_code == 202
            return wait_until(lambda: (status := client.get("/train").json())["state"] != "running" and status)

        answer = client.post("/annotate", content=photo).json()
        assert (answer["model"], answer["method"], len(answer["tags"])) == ("starter", "zero-shot", 10)
        assert "tagloom train" in get_detail(client.post("/annotate", params={"method": "mpmf"}, content=photo), 422)
        assert not any(tmp_path.iterdir())

        texts = urlencode([("label", f"object {number}") for number in range(MAX_LABELS_PER_REQUEST)])
        with closing(begin_upload(server, len(photo), f"/annotate?{texts}")) as upload:
            upload.send(photo)
            wait_until(lambda: get_metric(server, "tagloom_queue_seconds_count", queue="texts") > 1)
            assert client.post("/annotate", content=photo).json() == answer
            assert get_metric(server, "tagloom_queue_depth", queue="texts") == 1
        wait_until(lambda: get_metric(server, "tagloom_queue_depth", queue="texts") == 0)
        assert get_metric(server, "tagloom_queue_dropped_total", queue="texts") > MAX_LABELS_PER_REQUEST / 2

        nothing_to_learn = run_training()
        assert nothing_to_learn["state"] == "failed"
        assert "image" in nothing_to_learn["message"]

        for seed in range(16):
            client.post("/images", params={"tag": draw_picture(seed)[1]}, content=make_jpeg(seed)).raise_for_status()
        status = run_training()
        answer = client.post("/annotate", content=make_jpeg(0)).json()
        assert (answer["model"], answer["method"]) == (status["version"], "blend")
        assert answer["tags"][0]["label"] in draw_picture(0)[1]
