"""A replacement for draft training, which a worker process can import."""

import threading

from haarcli.errors import HaarError


def train_fake_draft(images, origin, effort):
    """Return the classes and the effort. The class "slow" alone never finishes, and "invalid" alone fails."""
    labels = [box.label for image in images.values() for box in image.boxes]
    if labels == ["slow"] and effort:
        threading.Event().wait()
    if labels == ["invalid"]:
        raise HaarError(f"{origin}: is invalid")
    return " ".join([*labels, f"{effort:g}"]).encode()
