"""Matrix Market in all its forms, and above all those that SciPy refuses or misreads."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from herds import sparse
from herds.sparse.files import text

REAL = "%%MatrixMarket matrix coordinate real general\n"
INTEGER, PATTERN = (REAL.replace("real", field) for field in ("integer", "pattern"))


@pytest.fixture
def read(cluster, ns, tmp_path):
    def read(content, **options):
        (tmp_path / "m.mtx").write_bytes(content.encode())
        return sparse.read(cluster, ns, tmp_path / "m.mtx", **options)

    return read


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array], ids=["array", "coordinate"])
@pytest.mark.parametrize(
    ("symmetry", "unit"),
    [("general", 1), ("symmetric", 0.1), ("skew-symmetric", 1), ("hermitian", 0.3 + 1j)],
)
def test_what_scipy_writes(cluster, ns, tmp_path, monkeypatch, form, symmetry, unit):
    monkeypatch.setattr(text, "CHUNK_CHARS", 50)
    a = np.random.default_rng(0).integers(-2, 3, (9, 9)) * unit
    dense = {"general": a[:4], "skew-symmetric": a - a.T}.get(symmetry, a + a.conj().T)
    scipy.io.mmwrite(tmp_path / "m.mtx", form(dense), symmetry=symmetry)
    matrix = sparse.read(cluster, ns, tmp_path / "m.mtx")
    np.testing.assert_array_equal(matrix.to_scipy().toarray(), dense, strict=True)
    assert matrix.labels.tolist() == list(range(len(dense)))


@pytest.mark.parametrize(
    ("content", "dense"),
    [
        ("%%MatrixMarket matrix coordinate pattern\n2 2 1\n2 1\n", [[0, 0], [1, 0]]),
        ("%%MatrixMarket vector coordinate real general\n2 1\n2 7\n", [[0], [7]]),
        ("%%MatrixMarket vector array integer general\n2\n3\n4\n", [[3], [4]]),
        ("\ufeff%%matrixmarket MATRIX Coordinate Real General\r\n\r\n1 1 1\r\n1 1 2", [[2]]),
        (REAL[1:] + "% é\n 1  2\t2\n% among\n\n  1\t1  +1.5 \n1 2 -inf\n", [[1.5, -np.inf]]),
        (REAL + "1 2 2\n1 1 1.5D+02\n1 2 .5d-1\n", [[150, 0.05]]),
        (REAL + "1 1 2\n1 1 1\n1 1 2\n", [[3]]),
        (REAL + "2 1 0\n", [[0], [0]]),
        (INTEGER + f"1 2 2\n1 1 {2**64 - 1}\n1 2 3.0\n", [[2**64 - 1, 3]]),
        (INTEGER + f"1 1 1\n1 1 {-(2**63)}\n", [[-(2**63)]]),
        (REAL.replace("general", "symmetric") + "2 2 1\n1 2 5\n", [[0, 5], [5, 0]]),
        (PATTERN.replace("general", "symmetric") + "2 2 2\n1 2\n2 1\n", [[0, 1], [1, 0]]),
    ],
)
def test_unusual_files(read, content, dense):
    assert read(content).to_scipy().toarray().tolist() == dense


def test_a_listed_zero_is_an_entry(read):
    assert read(REAL + "2 2 1\n1 2 0\n").nnz == 1


@pytest.mark.parametrize(("weighted", "value"), [(True, 3), (False, 1)])
def test_as_an_undirected_graph(read, weighted, value):
    matrix = read(REAL + "2 2 2\n2 1 3\n1 2 4\n", directed=False, weighted=weighted)
    assert matrix.to_scipy().toarray().tolist() == [[0, value], [value, 0]]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("2 2 1\n1 1 1\n", "line 1: the '%%MatrixMarket' banner is missing"),
        (REAL.replace("real", "rael"), "line 1: the field 'rael'"),
        (REAL + "2 2\n", "line 2: expected the sizes"),
        (REAL + f"{2**32} 1 0\n", "line 2: a matrix has at most"),
        (REAL + "2 2 2\n1 1 1\n2 2 1,5\n", "line 4: the value '1,5' is not a number"),
        (INTEGER + "2 2 1\n\n1 1 1.9\n", "line 4: the value '1.9' is not an integer"),
        (INTEGER + "2 2 1\n1 1 0x10\n", "line 3: the value '0x10' is not an integer"),
        (INTEGER + f"2 2 1\n1 1 {2**64}\n", "line 3: .* does not fit in 64 bits"),
        (INTEGER + f"2 2 2\n1 1 {2**63}\n1 2 -1\n", "line 4: .* fit"),
        (PATTERN + "2 2 1\n1 1 5\n", "line 3: expected 'row, column', but found 3 fields"),
        (REAL + "2 2 1\n0 1 1\n", "line 3: the row '0' is not between 1 and 2"),
        (REAL + "2 2 1\n1 3 1\n", "line 3: the column '3' is not between 1 and 2"),
        (REAL + "2 2 2\n1 1 1\n", "line 3: the file ends after 1 entries"),
        (REAL + "2 2 1\n1 1 1\n% x\n2 2 1\n", "line 5: one entry too many"),
        (REAL.replace("general", "symmetric") + "2 2 2\n1 2 5\n2 1 5\n", "line 4: .* in both"),
        (REAL.replace("general", "symmetric") + "2 3 0\n", "line 2: .* must be square"),
        (REAL.replace("general", "skew-symmetric") + "2 2 1\n1 1 5\n", "line 3: .* must be 0"),
    ],
)
def test_bad_files(cluster, ns, read, content, complaint):
    with pytest.raises(sparse.FormatError, match=f"m.mtx, {complaint}"):
        read(content)
    assert not list(cluster.keys(ns))
