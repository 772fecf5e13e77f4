"""`haar label`."""

import threading
lazy import webbrowser

import click

from haarcli.cli import process
from haarcli.formatting import escape_control_characters, format_count
lazy from haarcli.labelling import LabellingProject, LabellingServer


@click.command("label")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    default="labels.json",
    metavar="LABELS.json",
    help="The COCO file that stores the labels. A restart continues from it.  [default: labels.json]",
)
@click.option(
    "-m",
    "--model",
    metavar="MODEL",
    help="A .json file for the final model; if it exists, it gives the first suggestions. Any other model, "
    "such as face, only gives suggestions.  [default: LABELS.model.json]",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="N",
    help="The port on 127.0.0.1.  [default: any free port]",
)
@click.option("--no-browser", is_flag=True, help="Only print the page's address.")
def command(sources: tuple[str, ...], output: str, model: str | None, port: int, no_browser: bool) -> None:
    """Label images in the browser, while a model learns and suggests boxes.

    A SOURCE is a directory, an image, a video, or labels in any format that `haar train` reads. Existing
    labels are copied, and never modified. Every change is saved at once. Stop with Ctrl-C.

    \b
    Examples:
      haar label photos/
      haar label clip.mp4 -o bottles-labels.json -m bottles.json
    """
    process.configure_image_libraries()
    project = LabellingProject(sources, output, model)
    server = LabellingServer(project, port)
    label_path = escape_control_characters(str(project.label_path))
    with project:
        images = format_count(len(project.paths), "image")
        click.echo(f"Labelling {images} into {label_path}. Stop with Ctrl-C. The page is at", err=True)
        click.echo(server.url)
        if not no_browser:  # a terminal browser would block
            threading.Thread(target=webbrowser.open, args=(server.url,), daemon=True).start()
        server.serve_requests()
