"""A real S3 server that enforces Object Lock: SeaweedFS, on loopback, with made-up credentials.

The benchmarks use this too, so it imports no other test helper.
"""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

PROGRAM = Path(__file__).parent.parent / "build" / "seaweedfs" / "bin" / "weed"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def program():
    return str(PROGRAM) if PROGRAM.exists() else shutil.which("weed")


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class S3Server:
    """`environment` has the variables that lead boto3 here, and to nothing else."""

    def __enter__(self):
        import boto3
        from botocore.config import Config

        self._folder = Path(tempfile.mkdtemp(prefix="weed-"))
        ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
        self.environment = {
            "AWS_ACCESS_KEY_ID": "made-up-writer",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
        }
        self._start(ports)
        self.client = boto3.session.Session().client(
            "s3",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id="made-up-writer",
            aws_secret_access_key="made-up-secret",
            region_name="us-east-1",
            config=Config(proxies={}, retries={"total_max_attempts": 1}),
        )
        try:
            self._wait()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, ports):
        folder = self._folder
        credentials = [{"accessKey": "made-up-writer", "secretKey": "made-up-secret"}]
        writer = {"name": "writer", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [writer]}))
        options = {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 2000,
            "volume.max": 1000,
            "volume.minFreeSpace": "10MiB",
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
            **ports,
        }
        command = [program(), "server", *(f"-{name}={value}" for name, value in options.items())]
        with (folder / "log").open("wb") as log:
            one_volume_a_bucket = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
            self._process = subprocess.Popen(
                command, cwd=folder, stdout=log, stderr=log, env=one_volume_a_bucket
            )

    def _wait(self):
        """Wait until an object can be stored, which needs every part of the server."""
        deadline = time.monotonic() + 120
        while True:
            try:
                self.client.put_object(Bucket=self.new_bucket(locked=False), Key="ready", Body=b"ready")
                return
            except Exception:
                if time.monotonic() > deadline or self._process.poll() is not None:
                    raise RuntimeError((self._folder / "log").read_text()[-3000:]) from None
                time.sleep(0.2)

    def new_bucket(self, *, locked=True, default_days=None):
        name = f"b{os.urandom(6).hex()}"
        self.client.create_bucket(Bucket=name, ObjectLockEnabledForBucket=locked)
        if default_days:
            rule = {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": default_days}}
            configuration = {"ObjectLockEnabled": "Enabled", "Rule": rule}
            self.client.put_object_lock_configuration(Bucket=name, ObjectLockConfiguration=configuration)
        return name

    def versions(self, url):
        """Return every version under a URL, each with the keywords that name it in a request."""
        bucket, _, prefix = url.removeprefix("s3://").partition("?")[0].partition("/")
        pages = self.client.get_paginator("list_object_versions").paginate(Bucket=bucket, Prefix=prefix)
        return [
            {"Bucket": bucket, "Key": each["Key"], "VersionId": each["VersionId"]}
            for page in pages
            for each in page.get("Versions", ())
        ]

    def read(self, version):
        return self.client.get_object(**version)["Body"].read()
