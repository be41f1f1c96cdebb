"""What is refused before any request is sent, and the format of a segment."""

import gzip

import pytest
from helpers import run_python

from arcaeon_instrument import InvalidInputError
from arcaeon_instrument._internal.archive import segments
from arcaeon_instrument._internal.store.bucket import Bucket


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("https://bucket/prefix", {}),
        ("s3://key:hunter2@bucket", {}),
        ("s3://bucket/a/../b", {}),
        ("s3://bucket//a", {}),
        ("s3://bucket?endpoint=hunter2", {}),
        ("s3://bucket?lock-for=", {}),
        ("s3://bucket?lock-mode=strict", {}),
        ("s3://bucket", {"lock_for": "6m"}),
        ("s3://bucket", {"lock_for": "0d"}),
        ("s3://bucket", {"lock_for": "999999y"}),
        ("s3://bucket", {"lock_for": "7y", "without_lock": True}),
    ],
)
def test_a_doubtful_bucket_or_lock_is_refused(url, options):
    with pytest.raises(InvalidInputError) as refusal:
        Bucket(url, **options)
    assert "hunter2" not in str(refusal.value)


def test_only_a_whole_segment_of_a_limited_size_is_unpacked(monkeypatch):
    packed = segments.pack([b"r one", b"c two"])
    assert segments.unpack(packed) == [b"r one", b"c two"]
    assert {segments.unpack(packed[:size]) for size in range(len(packed))} == {None}
    assert segments.unpack(gzip.compress(b"r one\n")) is None
    monkeypatch.setattr(segments, "MOST_SEGMENT_BYTES", 20)
    assert segments.unpack(packed) is None


def test_boto3_is_imported_only_for_a_request():
    code = """
        import sys
        from arcaeon_instrument import ArchiveExporter, verify_store
        from arcaeon_instrument._internal.proof.witnesses.publishing import witnesses_named

        witnesses_named("s3://bucket/prefix")
        print({"boto3", "botocore"} & sys.modules.keys())
    """
    assert run_python(code) == "set()\n"
