from arcaeon_instrument._internal.bounded import BoundedDict


def test_the_entry_that_was_set_longest_ago_is_dropped():
    table = BoundedDict(2)
    table["a"] = 1
    table["b"] = 2
    table["a"] = 3
    table.setdefault("c", 4)
    assert list(table.items()) == [("a", 3), ("c", 4)]
