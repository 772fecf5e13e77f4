"""Progress bars."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock

from tqdm import tqdm
lazy from tqdm.contrib.logging import logging_redirect_tqdm

type ReportProgress = Callable[[str], None]


class ProgressBar(tqdm):
    """A tqdm bar with a thread lock.

    tqdm's multiprocessing lock starts a resource tracker that warns after Ctrl-C, and sets the start method.
    """


ProgressBar.set_lock(RLock())


def ignore_progress(activity: str) -> None:
    pass


@contextmanager
def show_stage_progress(
    initial: int, total: int | None, is_shown: bool, description: str = ""
) -> Iterator[tuple[ProgressBar, ReportProgress]]:
    """Yield a bar, which is drawn only on a terminal, and a function that shows the current activity."""
    bar = ProgressBar(
        total=total,
        initial=initial,
        # There is no estimate of the remaining time, since each stage mines for longer than the last.
        bar_format=("|{bar:10}| {n}/{total} done" if total else "Stages done: {n}") + " [{elapsed}{postfix}]",
        miniters=0,  # or tqdm would redraw only when a stage ends
        disable=None if is_shown else True,
        leave=False,
    )

    def report_progress(activity: str) -> None:
        bar.set_postfix_str(f"{description}: {activity}" if description else activity, refresh=False)
        bar.update(0)

    with bar, logging_redirect_tqdm(tqdm_class=ProgressBar):
        yield bar, report_progress
