import pytest
from label_server import ServerProcess
from toy_data import make_square_sampler, write_shape_dataset

from haarcli.datasets import read_labels
from haarcli.labelling import LabellingProject
from haarcli.labelling.server import create_app


class ApiClient:
    """Calls the application without a socket. Nothing trains, since the project is not entered."""

    def __init__(self, project):
        self.project, self.http = project, create_app(project, "token").test_client()

    def request_json(self, path, body=None, expected_status=200):
        response = self.http.open(f"/token/api/{path}", method="GET" if body is None else "POST", json=body)
        assert response.status_code == expected_status, response.text
        return response.json

    def edit_image(self, index, expected_status=200, **edit):
        return self.request_json(f"images/{index}/edits", edit, expected_status)

    def list_boxes(self, index):
        return self.request_json(f"images/{index}")["boxes"]


@pytest.fixture
def true_labels(tmp_path, monkeypatch):
    """The labels of the six images in `photos/`, in the working directory. Each has two red rings."""
    monkeypatch.chdir(tmp_path)
    directory = write_shape_dataset(tmp_path / "photos", 6, make_square_sampler("red", "red", "flag?"))
    labels = read_labels(directory)
    (directory / "truth.csv").unlink()
    return labels


@pytest.fixture
def open_client(true_labels):
    def create_client(*sources, output="labels.json", model=None):
        return ApiClient(LabellingProject(sources or ["photos"], output, model))

    return create_client


@pytest.fixture
def client(open_client):
    return open_client()


@pytest.fixture
def start_server(tmp_path, true_labels):
    servers = []

    def start_process(*arguments):
        servers.append(ServerProcess(tmp_path, *(arguments or ["photos"])))
        return servers[-1]

    yield start_process
    for server in servers:
        server.kill_process()
