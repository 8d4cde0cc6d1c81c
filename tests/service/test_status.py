from datetime import UTC, datetime

from tagloom.ingestion.sync_state import SourceSyncState, SyncState, write_sync_state
from tagloom.repository import ModelRepository
from tests.support.http import get_detail, get_metric, wait_until
from tests.support.postgres import INSTALL_COMMAND, find_programs, run_postgres
from tests.support.server import run_tagloom
from tests.support.uploads import run_command


def test_the_state_of_sync_is_served_and_exported_as_metrics(server, client, model_directory):
    assert client.get("/sync").json() is None
    assert "tagloom_sync" not in client.get("/metrics").text
    sources = [SourceSyncState(name="/private/photos", ok=False, message="The disk is missing.")]
    state = SyncState(state="failed", last_success_at=datetime.fromtimestamp(1e9, UTC), pass_count=3, sources=sources)
    with ModelRepository.open(model_directory) as repository:
        write_sync_state(repository, state)
    assert client.get("/sync").json() == client.get("/state").json()["sync"] == state.model_dump(mode="json")
    names = "failed", "failed_sources", "passes_total", "last_success_timestamp_seconds"
    assert [get_metric(server, f"tagloom_sync_{name}") for name in names] == [1, 1, 3, 1e9]
    assert "private" not in client.get("/metrics").text


def test_readiness_fails_and_liveness_holds_while_the_database_is_down(copy_model, require):
    require(programs := find_programs(), f"PostgreSQL is absent: {INSTALL_COMMAND}")
    with run_postgres(programs) as postgres:
        url, path = postgres.reset_database(), copy_model()
        assert run_command("move-library", "--model", path, "--to", url) == 0
        with run_tagloom(path, env={"TAGLOOM_DATABASE_URL": url}) as server:
            client = server.client
            ids = client.get("/ids", params={"with_tag": "sea"}).json()["ids"]
            client.post("/feedback", json={"ids": ids, "accept": ["Water|ocean"]}).raise_for_status()
            page = client.get("/similar", params={"text": "water", "with_tag": "ocean", "predicted": True}).json()
            assert page["total"] == len(ids) > 0

            postgres.stop()
            assert get_detail(client.get("/healthz"), 503)
            assert [client.get(route).status_code for route in ("/livez", "/metrics")] == [200, 200]
            postgres.start()
            wait_until(lambda: client.get("/healthz").is_success)
