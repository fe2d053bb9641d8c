import itertools
import signal

import pytest

import herds

# A shell's background job ignores SIGINT, and so would the scripts that the tests send Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

_namespaces = itertools.count()
_SHARE_FIXTURES = {"containers", "launchers", "sparse"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process runs a whole file, or a whole folder whose files share dear fixtures."""
    for item in items:
        folder = item.path.parent.name
        group = folder if folder in _SHARE_FIXTURES else f"{folder}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="module")
def cluster():
    """Three real nodes, shared by those tests of a file that leave them running."""
    with herds.local(3) as shared:
        yield shared


@pytest.fixture
def ns():
    """A namespace that no other test uses."""
    return f"test-{next(_namespaces)}"
