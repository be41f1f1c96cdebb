"""A record that a power cut spoiled is told apart from damage to several."""

from arcaeon_instrument._internal.ledger.lines import CheckpointRecord, is_holed_record


def holed(lines, start=512, end=1024):
    return (lines[:start] + bytes(end - start) + lines[end:]).removesuffix(b"\n")


def test_only_a_cosigned_record_can_be_long():
    signed, cosigned = (
        CheckpointRecord("t", "x" * 9000, "key", 1, "t", flag).line() for flag in (False, True)
    )
    assert is_holed_record(holed(cosigned), 0)
    assert not is_holed_record(holed(signed), 0)


def test_a_hole_that_joins_two_records_is_damage():
    first = CheckpointRecord("t", "x" * 440, "key", 1, "t" * 32).line()
    second = CheckpointRecord("t", "x" * 9000, "key", 1, "t", cosigned=True).line()
    assert not is_holed_record(holed(first + second), 0)
