import os
from functools import cache

import botocore.session
import buckets
import pytest

# Each new client would read the description of S3 from disk again, which takes longer than most tests.
one_loader = cache(botocore.session.create_loader)


@pytest.fixture(scope="session")
def s3_server():
    if not buckets.program():
        pytest.skip("needs SeaweedFS: run `make test-all` with micromamba installed")
    with buckets.S3Server() as server:
        server.shared_bucket = server.new_bucket()
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(botocore.session, "create_loader", one_loader)
    return s3_server


@pytest.fixture
def url(s3):
    """An empty prefix in a bucket that has Object Lock, and no default retention."""
    return f"s3://{s3.shared_bucket}/audit/{os.urandom(4).hex()}"


@pytest.fixture
def requests(monkeypatch):
    """The operation of each request that the package sends to a bucket."""
    from arcaeon_instrument._internal.store.bucket import Bucket

    sent, send = [], Bucket._request

    def counting(self, operation, **parameters):
        sent.append(operation)
        return send(self, operation, **parameters)

    monkeypatch.setattr(Bucket, "_request", counting)
    return sent
