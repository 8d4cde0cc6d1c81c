"""The HTTP connection, as other languages' standard clients, proxies and stalled readers use it."""

import json
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tagloom import client as client_module
from tagloom.client import Client
from tagloom.errors import ServiceError
from tests.support.http import API_KEY, get_metric, wait_until
from tests.support.server import run_tagloom

JAVA_PROGRAM = """
import java.net.URI;
import java.net.http.*;
import java.nio.file.Path;

public class Upload {
    public static void main(String[] arguments) throws Exception {
        var client = HttpClient.newBuilder().proxy(HttpClient.Builder.NO_PROXY).build();
        var body = HttpRequest.BodyPublishers.ofFile(Path.of(arguments[1]));
        for (var publisher : new HttpRequest.BodyPublisher[] {body, HttpRequest.BodyPublishers.fromPublisher(body)}) {
            var request = HttpRequest.newBuilder(URI.create(arguments[0])).POST(publisher).build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""
NODE_PROGRAM = """
const [url, path] = process.argv.slice(1), file = require("node:fs").readFileSync(path), form = new FormData();
form.append("file", new Blob([file]));
(async () => {
  for (const body of [form, JSON.stringify({image: file.toString("base64")})])
    console.log(await (await fetch(url, {method: "POST", body})).text());
})();
"""
UPGRADE_HEADERS = b"Host: localhost\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"


def connect_socket(server, receive_buffer_bytes=None):
    connection = socket.socket()
    connection.settimeout(60)
    if receive_buffer_bytes:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer_bytes)
    connection.connect((server.client.base_url.host, server.client.base_url.port))
    return connection


def open_stalled_stream(server):
    """Request several megabytes of annotations in one pipeline, and read none of them."""
    connection = connect_socket(server, 2048)
    request = f"GET /annotations?top_k=99 HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {API_KEY}\r\n\r\n"
    connection.sendall(request.encode() * 20)
    return connection


@pytest.mark.parametrize("program", ["curl", "java", "node"])
def test_a_standard_client_can_post_an_image(server, client, photo, require, tmp_path, program):
    require(shutil.which(program), f"{program} is not installed")
    (path := tmp_path / "photo.jpg").write_bytes(photo)
    (tmp_path / "Upload.java").write_text(JAVA_PROGRAM)
    url, curl_options = f"{server.url}/annotate", ["--http2", "--noproxy", "*", "-s", "-w", "\n"]
    arguments = {
        "curl": [*curl_options, "-F", f"file=@{path}", url, "--next", *curl_options, "--data-binary", f"@{path}", url],
        "java": [tmp_path / "Upload.java", url, path],
        "node": ["-e", NODE_PROGRAM, url, path],
    }
    output = subprocess.run([program, *arguments[program]], capture_output=True, text=True, check=True).stdout
    assert list(map(json.loads, output.splitlines())) == 2 * [client.post("/annotate", content=photo).json()]


@pytest.mark.parametrize("chunk_bytes", [7, 2**20])
def test_pipelined_upgrade_offers_keep_their_bodies_and_their_order(server, photo, chunk_bytes):
    upload = b"POST /annotate HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n%s" % (UPGRADE_HEADERS, len(photo), photo)
    requests = 2 * upload + b"GET /absent HTTP/1.1\r\n%sConnection: close\r\n\r\n" % UPGRADE_HEADERS
    with connect_socket(server) as connection, connection.makefile("rb") as responses:
        for start in range(0, len(requests), chunk_bytes):
            connection.sendall(requests[start : start + chunk_bytes])
        assert [part[:3] for part in responses.read().split(b"HTTP/1.1 ")[1:]] == [b"200", b"200", b"404"]


def test_connect_is_refused(server):
    with connect_socket(server) as connection:
        connection.sendall(b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_clients_that_stop_reading_time_out(strict_server):
    def get_stream_count():
        return get_metric(strict_server, "tagloom_queue_depth", queue="streams")

    with ExitStack() as connections:
        for _ in range(8):
            connections.enter_context(open_stalled_stream(strict_server))
        wait_until(lambda: get_stream_count() == 8)
        wait_until(lambda: get_stream_count() == 0, 30)
        assert strict_server.client.get("/annotations").status_code == 200


def test_a_client_that_stops_reading_does_not_block_shutdown(copy_model):
    with (
        run_tagloom(copy_model(), env={"TAGLOOM_UPLOAD_TIMEOUT_SECONDS": "600"}) as server,
        open_stalled_stream(server),
    ):
        wait_until(lambda: get_metric(server, "tagloom_requests_total", route="/annotations"))
        wait_until(lambda: get_metric(server, "tagloom_queue_depth", queue="streams"))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0


def test_a_slow_consumer_receives_the_whole_stream(server, monkeypatch):
    with Client(server.url) as client:
        expected = list(client.iter_annotations())
        monkeypatch.setattr(client_module, "_SLOW_CONSUMER_SECONDS", -1)
        assert list(client.iter_annotations()) == expected


def test_the_client_uses_a_proxy_only_for_other_machines(server, monkeypatch):
    proxied_urls = []

    class ProxyHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            proxied_urls.append(self.path)
            self.send_error(502)

    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    with HTTPServer(("127.0.0.1", 0), ProxyHandler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
        with Client("http://photos.invalid") as client, pytest.raises(ServiceError, match="502"):
            client.get_model()
        monkeypatch.setenv("all_proxy", f"socks5://127.0.0.1:{proxy.server_port}")
        for url in server.url, server.url.replace("127.0.0.1", "LocalHost"):
            with Client(url) as client:
                assert client.get_model().version
        proxy.shutdown()
    assert proxied_urls == ["http://photos.invalid/model"]
