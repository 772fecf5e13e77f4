"""The examples, links and generated pages of the documentation.

Every `sh`, `python` and `pycon` block and every indented block is executed. A page's blocks run in order, in
a directory of small example files. There are two deviations from the text. Outside the tutorial,
SHORTENED_HAAR appends options to the two slow commands. And lines that set up a clone or run a benchmark are
only checked to name an existing target or script.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import click
import cv2
import pytest
from clips import make_clip
from wheels import use_local_wheels, write_opencv_wheel

import haarcli
from haarcli.cli.main import COMMANDS, main
from haarcli.datasets import read_labels
from haarcli.model.io import registry, resolve_model
from haarcli.samples import Cutout, Synthesiser, crop_samples, write_samples

ROOT = Path(__file__).parents[1]
TUTORIAL = ROOT / "docs" / "tutorial.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Groups: a fenced block's language and code, or else the code of an indented block.
CODE_BLOCK = re.compile(r"^```(\w*)[^\n]*\n(.*?)^```|(?<=\n\n)((?: {4}[^\n]*\n)+)", re.MULTILINE | re.DOTALL)
UNEXECUTED_LANGUAGES = ("c", "csv", "js", "json", "text", "yaml")
# Groups: the target of make, or else the script.
PROJECT_COMMAND = re.compile(
    r"^(?:(?:\w+=\S+ )?make (\w+)|python (scripts/\S+)|\. \.venv/bin/activate).*", re.MULTILINE
)
SHORTENED_HAAR = """
haar() {
    case $1 in
        train) command haar "$@" --stages 2 --num-pos 200 --num-neg 200 --no-mirror ;;
        postopt) command haar "$@" --no-refit ;;
        *) command haar "$@" ;;
    esac
}
"""
DOCTEST_RUNNER = """
import doctest, json, sys, haarcli
runner = doctest.DocTestRunner()
for code in json.load(sys.stdin):
    runner.run(doctest.DocTestParser().get_doctest(code, {"haarcli": haarcli}, "example", None, 0))
sys.exit(bool(runner.failures))
"""

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
each_command = pytest.mark.parametrize("name", COMMANDS)


def read_page(page):
    return page.read_text(encoding="utf-8")


def get_command(name):
    return main.get_command(click.Context(main), name)


def list_code_blocks(markdown):
    """Return the language and code of each block. An indented or unmarked block is shell code."""
    return [
        (language or "sh", fenced or textwrap.dedent(indented))
        for language, fenced, indented in CODE_BLOCK.findall(markdown)
    ]


def remove_project_commands(code):
    for target, script in PROJECT_COMMAND.findall(code):
        assert not target or f"\n{target}:" in read_page(ROOT / "Makefile"), f"no make target {target}"
        assert (ROOT / script).exists(), f"no script {script}"
    return PROJECT_COMMAND.sub("", code)


def run_examples(markdown, directory, shell_prelude=SHORTENED_HAAR):
    blocks = list_code_blocks(markdown)
    # One process runs all doctests, since each would import the package again.
    doctests = [code for language, code in blocks if language == "pycon"]
    for language, code in blocks:
        if language == "sh":
            script = shell_prelude + remove_project_commands(code)
            run_process(["bash", "-e", "-o", "pipefail", "-c", script], directory)
        elif language == "python":
            if "import supervision" in code and not find_spec("supervision"):  # an optional dependency
                continue
            (directory / "example.py").write_text(code, encoding="utf-8")  # Dask's workers import it
            run_process([sys.executable, "example.py"], directory)
        else:
            assert language in ("pycon", *UNEXECUTED_LANGUAGES), f"unknown language {language}"
    if doctests:
        run_process([sys.executable, "-c", DOCTEST_RUNNER], directory, json.dumps(doctests))


def run_process(command_line, directory, input_text=""):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(
        command_line, cwd=directory, env=environment, input=input_text, capture_output=True, text=True
    )
    assert process.returncode == 0, f"{command_line[-1]}\n{process.stdout}\n{process.stderr}"


def parse_inline_commands(markdown):
    """Raise `click.UsageError` for an unknown command or option in a code span of the prose."""
    for name, arguments in re.findall(r"`haar ([a-z]+)([^`]*)`", CODE_BLOCK.sub("", markdown)):
        if name not in COMMANDS:
            raise click.UsageError(f"unknown command {name}")
        context = click.Context(get_command(name), help_option_names=["-h", "--help"])
        # The prose may name an option without its value.
        context.command.make_parser(context).parse_args([*shlex.split(arguments), "value"])


def list_anchors(page):
    """Return the fragment identifiers that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", read_page(page)), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings]
    return {*slugs, *(f"{slug}-{index}" for slug in slugs for index in range(1, slugs.count(slug)))}


def find_broken_links(page):
    broken_links = []
    for link in re.findall(r"\]\(([^):]+)\)", CODE_BLOCK.sub("", read_page(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.fixture(scope="session")
def example_files(tmp_path_factory, demo_path):
    """The files that the tutorial's last section lists, and those of face-model.md and formats.md."""
    directory, image = tmp_path_factory.mktemp("examples"), cv2.imread(str(demo_path))
    for name in ("photos", "backgrounds"):
        (directory / name).mkdir()
    for name in ("photo.jpg", "photos/a.jpg", "photos/b.jpg"):
        shutil.copy(demo_path, directory / name)
    make_clip(directory / "clip.mp4", [image[:240, left : left + 320] for left in range(0, 50, 10)])
    backgrounds = [directory / "backgrounds" / f"{left}.png" for left in (0, 170, 340)]
    for path in backgrounds:
        cv2.imwrite(str(path), image[180:300, int(path.stem) :][:, :160])
    logo = shutil.copy(demo_path.with_name("badge.png"), directory / "logo.png")
    for seed, name in enumerate(("labelled", "test")):
        Synthesiser([Cutout(logo)], backgrounds, seed=seed).write_scenes(directory / name, 12)
    write_samples(directory / "crops", crop_samples(read_labels(directory / "labelled")))
    for name in ("model.json", "model.xml"):
        run_examples(f"```sh\nhaar train --pos labelled -o {name}\n```", directory)
    shutil.copytree(directory / "crops", directory / "faces-train")
    shutil.copytree(directory / "photos", directory / "faces-photos")
    checkpoint = ROOT / "tests" / "formats" / "version3" / "ferns.checkpoint"
    shutil.copy(checkpoint, directory / "cars.json.5e0f1c2ab37d.checkpoint")
    return directory


@pytest.fixture(scope="session")
def wheel_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheels")
    write_opencv_wheel(directory, {name: resolve_model(name).read_bytes() for name in registry.STOCK_SHA256})
    return directory


@pytest.fixture
def clone_directory(tmp_path, demo_path, wheel_directory, monkeypatch):
    """What a clone has after `make demo`. `haar models install` writes inside it."""
    use_local_wheels(wheel_directory, monkeypatch)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "user-data"))
    shutil.copytree(demo_path.parent, tmp_path / "data")
    (tmp_path / "out").mkdir()
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if page != TUTORIAL], ids=lambda page: page.name)
def test_examples_run_without_error(page, clone_directory, example_files):
    if page.name not in ("README.md", "training.md"):  # these must run as written in a clone
        shutil.copytree(example_files, clone_directory, dirs_exist_ok=True)
    run_examples(read_page(page), clone_directory)


def test_tutorial_gives_stated_results(clone_directory):
    run_examples(read_page(TUTORIAL), clone_directory, shell_prelude="")
    output_directory = clone_directory / "out"
    plain, tuned = (
        haarcli.evaluate(output_directory / "test", output_directory / name).summary()
        for name in ("badge.xml", "tuned.xml")
    )
    assert plain["hits"] == tuned["hits"] == 10
    assert tuned["false"] <= 2 < plain["false"]
    upright, rotated = (
        haarcli.Detector(output_directory / name).detect(output_directory / "rotated.jpg")
        for name in ("tuned.xml", "badge35.json")
    )
    assert len(upright) == 0
    x, y, width, height = rotated.boxes[0]
    assert (x + width / 2, y + height / 2) == pytest.approx((260, 412), abs=8)


@pytest.mark.parametrize(
    ("markdown", "message"),
    [
        ("Text\n\n    haar info --bad\n", "No such option"),
        ("```\nhaar bad\ntrue\n```", "No such command"),
        ("```sh\nhaar info absent.xml | cat\n```", "absent.xml"),
        ("```sh\nmake bad\n```", "no make target"),
        ("```sh\npython scripts/bad.py\n```", "no script"),
        ("```bash\ntrue\n```", "unknown language"),
        ("```python\n1 / 0\n```", "ZeroDivisionError"),
        ("```pycon\n>>> 1\n2\n```", "Expected"),
    ],
)
def test_example_runner_reports_failures(markdown, message, tmp_path):
    with pytest.raises(AssertionError, match=message):
        run_examples(markdown, tmp_path)


@each_page
def test_inline_commands_parse(page):
    parse_inline_commands(read_page(page))


@pytest.mark.parametrize("markdown", ["Run `haar info --bad`.", "Run `haar bad`."])
def test_inline_command_check_rejects_unknown_names(markdown):
    with pytest.raises(click.UsageError, match="bad"):
        parse_inline_commands(markdown)


@each_page
def test_links_and_anchors_resolve(page):
    assert find_broken_links(page) == []


def test_link_check_reports_missing_files_and_anchors(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# The `x` flag\n[](#the-x-flag) [](a.md#the-x-flag) [](#y) [](a.md#y) [](b.md)")
    assert find_broken_links(page) == ["#y", "a.md#y", "b.md"]


def test_readme_links_to_every_page():
    readme = read_page(ROOT / "README.md")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []


def test_generated_pages_are_current(tmp_path):
    run_process([sys.executable, str(ROOT / "scripts" / "generate_docs.py"), str(tmp_path)], tmp_path)
    for name in ("api.md", "commands.md"):
        assert read_page(ROOT / "docs" / name) == read_page(tmp_path / name), "run `make docs`"


def test_changelog_starts_with_current_version():
    assert re.findall(r"^## (\d.*)", read_page(ROOT / "CHANGELOG.md"), re.MULTILINE)[0] == haarcli.__version__


@each_command
def test_help_has_example_and_describes_every_option(name):
    command = get_command(name)
    assert f"  haar {name} " in command.help
    assert [
        option.opts for option in command.params if isinstance(option, click.Option) and not option.help
    ] == []


def test_help_imports_no_numerical_library():
    command_line = [sys.executable, "-X", "importtime", "-m", "haarcli", "--help"]
    process = subprocess.run(command_line, capture_output=True, text=True, check=True)
    assert all(name in process.stdout for name in COMMANDS)
    imported = set(re.findall(r"\| +(\w+)", process.stderr))
    assert "click" in imported
    assert not imported & {"cv2", "llvmlite", "numba", "numpy"}


def test_shell_completes_option_names():
    request = {"_HAAR_COMPLETE": "bash_complete", "COMP_WORDS": "haar detect --form", "COMP_CWORD": "2"}
    command_line = [sys.executable, "-m", "haarcli"]
    assert subprocess.check_output(command_line, env=os.environ | request, text=True) == "plain,--format\n"
