import itertools

import pytest

import herds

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
