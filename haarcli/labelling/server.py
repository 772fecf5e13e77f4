"""The HTTP interface of a `LabellingProject`, on the loopback address.

Every URL starts with the token. So the page and its images need no cookie, which the browser would also send
to any other port of this host.
"""

import logging
import os
import re
import secrets
import socket
from pathlib import Path
from typing import Any

from flask import Blueprint, Flask, Response, abort, request, send_from_directory
from waitress.server import create_server
from werkzeug.exceptions import HTTPException

from haarcli.errors import HaarError
from haarcli.labelling.labels import EditConflictError
from haarcli.labelling.messages import format_edit, get_field, parse_class_name, parse_edit
from haarcli.labelling.project import LabellingProject

LOOPBACK_ADDRESS = "127.0.0.1"
# Any port is allowed, since an SSH tunnel may change it. Another name would allow DNS rebinding.
ALLOWED_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
STATIC_DIRECTORY = Path(__file__).with_name("static")
# Windows takes MIME types from its registry, where that of JavaScript is often wrong.
MIME_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
MAX_BODY_SIZE = 1 << 22  # bytes; about 30,000 boxes
THREAD_COUNT = 8  # more than a browser's six connections
RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

type JsonObject = dict[str, Any]


class LabellingServer:
    """Listens from its creation. `port` 0 selects a free one.

    Attributes:
        url: The page's address, with the token.
    """

    def __init__(self, project: LabellingProject, port: int = 0) -> None:
        try:
            listener = socket.create_server((LOOPBACK_ADDRESS, port))
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise HaarError(f"cannot listen on port {port}: {cause}; choose another with --port") from error
        token = secrets.token_urlsafe(24)
        self.url = f"http://{LOOPBACK_ADDRESS}:{listener.getsockname()[1]}/{token}/"
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns of every queued request
        self._server = create_server(
            create_app(project, token),
            sockets=[listener],
            threads=THREAD_COUNT,
            max_request_body_size=MAX_BODY_SIZE,
        )

    def serve_requests(self) -> None:
        """Return after a `KeyboardInterrupt`, once the running requests have finished."""
        self._server.run()


def create_app(project: LabellingProject, token: str) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.register_blueprint(_create_routes(project), url_prefix=f"/{token}")

    @app.before_request
    def authorise_request() -> None:
        host = request.headers.get("Host", "")
        if not ALLOWED_HOST.fullmatch(host):
            abort(403, "the Host header must be 127.0.0.1 or localhost")
        if request.headers.get("Origin") not in (None, f"http://{host}"):
            abort(403, "requests from another origin are refused")
        if not secrets.compare_digest(request.path.split("/")[1].encode(errors="replace"), token.encode()):
            abort(403, "the token is wrong; open the address that haar label printed")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(RESPONSE_HEADERS)
        return response

    @app.errorhandler(HTTPException)
    def report_http_error(error: HTTPException) -> tuple[JsonObject, int]:
        return {"error": error.description}, error.code or 500

    @app.errorhandler(HaarError)
    def report_input_error(error: HaarError) -> tuple[JsonObject, int]:
        return {"error": str(error)}, 409 if isinstance(error, EditConflictError) else 400

    return app


def _create_routes(project: LabellingProject) -> Blueprint:
    routes = Blueprint("labelling", __name__)

    def check_index(index: int) -> int:
        if not 0 <= index < len(project.paths):
            abort(404, f"there is no image with index {index}")
        return index

    @routes.get("/")
    @routes.get("/static/<name>")
    def get_static_file(name: str = "index.html") -> Response:
        return send_from_directory(STATIC_DIRECTORY, name, mimetype=MIME_TYPES.get(Path(name).suffix))

    @routes.get("/api/project")
    def get_project() -> JsonObject:
        paths = {"label_path": str(project.label_path), "model_path": str(project.model_path)}
        return paths | {"names": project.list_names()}

    @routes.get("/api/status")
    def get_status() -> JsonObject:
        return project.get_status()

    @routes.get("/api/progress")
    def get_progress() -> JsonObject:
        return {"images": project.list_progress()}

    @routes.get("/api/images/<int:index>")
    def get_image(index: int) -> JsonObject:
        return project.describe_image(check_index(index))

    @routes.get("/api/images/<int:index>/pixels")
    def get_pixels(index: int) -> Response:
        return Response(project.encode_image(check_index(index)), mimetype="image/jpeg")

    @routes.post("/api/images/<int:index>/edits")
    def edit_image(index: int) -> JsonObject:
        inverse = project.edit_image(check_index(index), parse_edit(request.json))
        return {"image": project.describe_image(index, timeout=0), "inverse": format_edit(inverse)}

    @routes.post("/api/classes")
    def change_class() -> JsonObject:
        project.change_class(*(parse_class_name(request.json, key) for key in ("old_name", "new_name")))
        return project.get_status()

    @routes.post("/api/next")
    def choose_next_image() -> JsonObject:
        index = get_field(request.json, "current_index", int)
        return {"index": project.choose_next_image(None if index is None else check_index(index))}

    @routes.post("/api/train")
    def start_final_training() -> JsonObject:
        project.start_final_training()
        return project.get_status()

    return routes
