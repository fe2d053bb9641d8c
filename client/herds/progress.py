"""The progress bar of a `fetch`. A thread of its own asks the nodes how much work is left."""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

from herds import notebook
from herds.session.monitoring import ask
from herds.session.session import Session
from herds_proto.errors import HerdsError
from herds_proto.monitoring import CountWork

_FIRST_LOOK_S = 0.01
_INTERVAL_S = 0.1

Draw: TypeAlias = Callable[[float, str], None]  # Takes the share that is done, and a caption.


@contextlib.contextmanager
def progress_bar(session: Session) -> Iterator[None]:
    if notebook.shows_html():
        bar = _in_notebook()
    elif sys.stderr and sys.stderr.isatty():
        bar = _on_terminal()
    else:
        yield
        return
    with bar as draw:
        watcher = _Watcher(session, draw)
        threading.Thread(target=watcher.watch, name="herds-progress", daemon=True).start()
        try:
            yield
        except BaseException:
            watcher.end(watcher.share, "stopped")
            raise
        watcher.end(1.0, "done")


class _Watcher:
    def __init__(self, session: Session, draw: Draw) -> None:
        self.share = 0.0
        self._session, self._draw = session, draw
        self._began = time.monotonic()
        self._ended = threading.Event()
        self._drawing = threading.Lock()

    def watch(self) -> None:
        left_by_pe: dict[int, int] = {}
        done, left, pause = 0, 0, _FIRST_LOOK_S
        with contextlib.suppress(HerdsError):  # The cluster was closed.
            while not self._ended.wait(pause):
                asked = time.monotonic()
                left_by_pe |= ask(self._session, CountWork(), int)[0]
                # A big graph is dear to count, so that gets at most a tenth of the time.
                pause = min(max(_INTERVAL_S, 10 * (time.monotonic() - asked)), 5.0)
                before, left = left, sum(left_by_pe.values())
                done += max(before - left, 0)
                with self._drawing:
                    if not self._ended.is_set():
                        self._show(done / (done + left or 1), f"{left:,} to go")

    def end(self, share: float, caption: str) -> None:
        """It does not wait for the thread, which may be waiting for a node."""
        self._ended.set()
        with self._drawing:
            self._show(share, caption)

    def _show(self, share: float, caption: str) -> None:
        self.share = share
        self._draw(share, f"{share:.0%}, {caption}, {time.monotonic() - self._began:.1f} s")


@contextlib.contextmanager
def _on_terminal() -> Iterator[Draw]:
    from rich import console, progress

    with progress.Progress(
        progress.BarColumn(),
        progress.TextColumn("{task.description}"),
        console=console.Console(stderr=True),
        redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),  # To print above the bar.
    ) as bar:
        task = bar.add_task("0%", total=1)
        yield lambda share, caption: bar.update(task, completed=share, description=caption)


@contextlib.contextmanager
def _in_notebook() -> Iterator[Draw]:
    """Plain HTML, which needs no widgets."""

    def picture(share: float, caption: str) -> dict[str, str]:
        bar = f'<progress value="{share:.3f}" max="1"></progress>'
        return {"text/html": f"{bar} {caption}", "text/plain": caption}

    display = importlib.import_module("IPython.display").display
    handle = display(picture(0, "0%"), raw=True, display_id=True)
    yield lambda share, caption: handle.update(picture(share, caption), raw=True)
