"""How a test and the code that it runs on nodes tell each other where they are: through files."""

import time


def eventually(condition):
    """Wait for what other processes do unannounced. The test's timeout bounds the wait."""
    while not condition():
        time.sleep(0.005)


class Tally:
    """Counts events across processes."""

    def __init__(self, path):
        self.path = str(path)
        path.touch()

    def add(self):
        with open(self.path, "a") as file:
            file.write(".")

    @property
    def count(self):
        with open(self.path) as file:
            return len(file.read())

    def wait(self, count=1):
        eventually(lambda: self.count >= count)


class Gate:
    """Holds a kernel or a rank until the test opens it, at the latest on leaving the block."""

    def __init__(self, directory):
        self.arrivals = Tally(directory / "arrivals")
        self._openings = Tally(directory / "openings")

    def hold(self):
        self.arrivals.add()
        self._openings.wait()

    def open(self):
        self._openings.add()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()
