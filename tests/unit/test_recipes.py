import pytest

from herds_proto.keys import pack
from herds_proto.ops import Builtin, Options, Transform
from herds_proto.values import FileStore, freeze
from herds_server.core.recipes import Recipes
from herds_server.core.shard import Shard

OUT, SOURCE = pack((0, "out", 0, 0)), pack((1, "source", 0, 0))
ATOMS = (None, True, 1, -(2**63), 1.0, -0.0, float("nan"), "é", b"e")


@pytest.mark.parametrize(
    ("recipe", "is_packed"),
    [
        (Transform(OUT, -(2**63)), True),
        (Transform(OUT, 5000, (SOURCE, SOURCE), ATOMS, ATOMS[::-1]), True),
        (Transform(OUT, int(Builtin.PICK), (SOURCE,), (3,)), True),
        (Transform(OUT, 5000, (), (freeze([1], FileStore(None)),)), False),
        (Transform(OUT, 5000, (), (), (), Options(retries=1)), False),
    ],
)
def test_a_packed_recipe_reads_as_it_did(recipe, is_packed):
    recipes = Recipes({OUT: recipe})
    recipes.pack([OUT, OUT, SOURCE])
    assert repr(recipes.of(OUT)) == repr(recipe)
    assert recipes.of(SOURCE) is None
    assert recipes.packed_codes() == ({recipe.code} if is_packed else set())


def test_a_burst_is_packed_at_later_ticks_unless_it_is_long(monkeypatch):
    monkeypatch.setattr("herds_server.core.recipes._BACKLOG_MAX", 2)
    shard = Shard(0, [])
    reader, first, redefined, last = (pack((0, "a", index, 0)) for index in range(4))
    for address in (reader, first, redefined, last):
        shard.define(Transform(address, Builtin.CONCAT.value, (SOURCE,) * (address == reader)))
        shard.accept({address: 1})
    shard.erase([redefined], ())
    shard.define(Transform(redefined, Builtin.CONCAT.value))

    def packed():
        return {address for address, recipe in shard.recipes.items() if type(recipe) is bytes}

    assert packed() == {reader, last}
    shard.recipes.pack_backlog(shard.values, idle=False)
    assert packed() == {reader, first, last}
