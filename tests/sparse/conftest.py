import itertools

import pytest

import herds

_names = itertools.count()


@pytest.fixture(scope="package", params=[1, 2, 3, 7], ids="{} PEs".format)
def pes(request):
    """A cluster of each size. The first leaves the compiled loops in the others' cache."""
    with herds.local(request.param) as local:
        yield local


@pytest.fixture(scope="session")
def fresh():
    """Makes names that nothing else has."""
    return lambda: f"matrix-{next(_names)}"
