import itertools
import signal

import pytest

import herds

# A shell's background job ignores SIGINT, and so would the scripts that the tests send Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

_namespaces = itertools.count()


@pytest.fixture(scope="session")
def cluster():
    """Three real nodes, shared by every test that leaves them running."""
    with herds.local(3) as shared:
        yield shared


@pytest.fixture
def ns():
    """A namespace that no other test uses."""
    return f"test-{next(_namespaces)}"
