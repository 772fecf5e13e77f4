"""The server's access rules, and the life of its process."""

import shutil
import signal
import socket
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from label_server import make_box, wait_until

from haarcli import HaarError
from haarcli.datasets import read_labels
from haarcli.labelling import LabellingServer

EDIT = {"add": [make_box()]}


@pytest.mark.parametrize("prefix", ["", "/wrong", "/toke", "/token2", "/tökén"])
@pytest.mark.parametrize("path", ["/", "/static/main.js", "/api/project", "/api/images/0/pixels"])
def test_wrong_token_is_refused(client, prefix, path):
    with client.http.get(f"/token{path}") as response:
        assert response.status_code == 200
    response = client.http.get(prefix + path)
    assert (response.status_code, response.json["error"][:18]) == (403, "the token is wrong")


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.com"},
        {"Origin": "null"},
        {"Origin": "http://localhost:81"},
        {"Host": "example.com"},
        {"Host": "localhost.example.com", "Origin": "http://localhost.example.com"},
    ],
)
def test_foreign_origin_or_host_is_refused(client, headers):
    assert client.http.post("/token/api/images/0/edits", json=EDIT, headers=headers).status_code == 403
    assert client.http.get("/token/api/images/0/pixels", headers=headers).status_code == 403
    assert not Path("labels.json").exists()


@pytest.mark.parametrize("host", ["127.0.0.1:8000", "localhost:9000"])
def test_own_origin_is_accepted(client, host):
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert client.http.post("/token/api/images/0/edits", json=EDIT, headers=headers).status_code == 200


def test_form_post_is_refused(client):
    assert (
        client.http.post("/token/api/images/0/edits", data="{}", content_type="text/plain").status_code == 415
    )


@pytest.mark.parametrize(
    "path",
    [
        "api/images/6/pixels",
        "api/images/-1/pixels",
        "api/images/../outside.png/pixels",
        "api/images/..%2Foutside.png/pixels",
        "static/../server.py",
        "static/..%2Fserver.py",
        "static/..%5Cserver.py",
        "outside.png",
        "photos/0.png",
    ],
)
def test_path_outside_sources_is_not_served(open_client, path):
    shutil.copy("photos/0.png", "outside.png")
    assert open_client().http.get(f"/token/{path}").status_code == 404


def test_page_forbids_other_origins(client):
    with client.http.get("/token/") as response:
        policy = response.headers["Content-Security-Policy"]
    sources = {source for directive in policy.split("; ") for source in directive.split()[1:]}
    assert "default-src 'none'" in policy
    assert sources == {"'none'", "'self'"}


def test_occupied_port_is_reported(client):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(HaarError, match="with --port"):
        LabellingServer(client.project, listener.getsockname()[1])


def test_training_without_boxes_is_refused(client):
    assert "no box" in client.request_json("train", {}, 400)["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="requires signals, and psutil's list of sockets")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_process_listens_on_loopback_and_leaves_labels_and_no_worker(start_server, signal_name):
    psutil = pytest.importorskip("psutil")
    server = start_server()
    process = psutil.Process(server.process.pid)
    listeners = [item.laddr for item in process.net_connections() if item.status == psutil.CONN_LISTEN]
    assert listeners == [("127.0.0.1", urlsplit(server.url).port)]
    server.request_json("images/0/edits", EDIT)
    workers = wait_until(lambda: len(children := process.children()) >= 2 and children)
    server.process.send_signal(getattr(signal, signal_name))
    assert "Traceback" not in server.process.communicate(timeout=60)[1]

    def is_alive(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(is_alive, workers)))
    assert read_labels("labels.json")[0].labels == ("ring",)
