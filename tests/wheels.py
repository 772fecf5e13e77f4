"""A local wheel for `haar models install` to download, so that no test needs a package index."""

import os
import zipfile

from haarcli.model.io import registry


def use_local_wheels(directory, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    settings = {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": directory.as_uri()}
    for name, value in settings.items():
        monkeypatch.setenv(f"PIP_{name}", value)


def write_opencv_wheel(directory, files):
    """`files` maps each cascade's short name to its content."""
    project, version = registry.OPENCV_REQUIREMENT.split("==")
    stem = f"{project.replace('-', '_')}-{version}"
    with zipfile.ZipFile(directory / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", f"Name: {project}\nVersion: {version}\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        wheel.writestr("cv2/__init__.py", "")
        for name, content in files.items():
            wheel.writestr(f"cv2/data/haarcascade_{name}.xml", content)
