"""A real PostgreSQL server and a real pooler, on loopback. The benchmarks use them too."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg

PASSWORD = "s3cret-Pa55word"
_USER = "postgres" if os.geteuid() == 0 else None  # The server refuses to run as root.


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _wait_for(url):
    deadline = time.monotonic() + 60
    while True:
        try:
            return psycopg.connect(url).close()
        except psycopg.OperationalError:
            assert time.monotonic() < deadline, "the server did not start"
            time.sleep(0.02)


class Server:
    def __init__(self):
        self.programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
        self.folder, self.port = Path(tempfile.mkdtemp(dir="/var/tmp", prefix="arcaeon-")), _free_port()
        (self.folder / "password").write_text(PASSWORD)
        if _USER:
            shutil.chown(self.folder, _USER)
        self._run(
            self.programs / "initdb", "data", "-U", "owner", "-A", "md5", "--pwfile=password", "-N"
        ).wait()

    def _run(self, *command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(command, cwd=self.folder, user=_USER, start_new_session=True, **quiet)

    def url(self, name="postgres", user="owner", port=None):
        return f"postgresql://{user}:{PASSWORD}@127.0.0.1:{port or self.port}/{name}"

    def start(self):
        settings = ["-p", str(self.port), "-k", "", "-h", "127.0.0.1"]
        self.process = self._run(self.programs / "postgres", "-D", "data", *settings)
        _wait_for(self.url())
        return self

    def signal(self, number):
        """Signals the server and each of its processes, which are not in its process group."""
        pid = self.process.pid
        os.kill(pid, signal.SIGSTOP)
        children = [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
        for each in (*children, pid):
            os.kill(each, number)
        return children

    def kill(self):
        children = self.signal(signal.SIGKILL)
        self.process.wait()
        while any(_is_running(each) for each in children):
            time.sleep(0.01)

    def new_database(self):
        name = f"d{os.urandom(4).hex()}"
        sql(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    @contextmanager
    def pooled(self, url):
        port = _free_port()
        (self.folder / "users").write_text(f'"owner" "{PASSWORD}"')
        (self.folder / "pooler.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\npool_mode = transaction\ndefault_pool_size = 6\n"
            "server_round_robin = 1\nauth_type = scram-sha-256\nauth_file = users\n"
        )
        with self._run("/usr/sbin/pgbouncer", "pooler.ini") as pooler:
            try:
                pooled = url.replace(f":{self.port}/", f":{port}/")
                _wait_for(pooled)
                yield pooled
            finally:
                pooler.kill()

    __enter__ = start

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.signal(signal.SIGCONT)
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()
        shutil.rmtree(self.folder)


def _is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def sql(url, statement, *values):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else None
