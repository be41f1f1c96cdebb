"""A real PostgreSQL server and a real pooler, on loopback. The benchmarks use them too."""

import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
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
    def __init__(self, *settings, standby_of=None):
        """Each setting is a line of postgresql.conf."""
        self.programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
        self.folder, self.port = Path(tempfile.mkdtemp(dir="/var/tmp", prefix="arcaeon-")), _free_port()
        (self.folder / "password").write_text(PASSWORD)
        if _USER:
            shutil.chown(self.folder, _USER)
        if standby_of:
            make = ["pg_basebackup", "-D", "data", "-d", standby_of.url(), "-R", "-N", "-c", "fast"]
        else:
            make = ["initdb", "data", "-U", "owner", "-A", "md5", "--pwfile=password", "-N"]
        assert self._run(self.programs / make[0], *make[1:]).wait() == 0
        with open(self.folder / "data/postgresql.conf", "a") as configuration:
            configuration.writelines(f"{setting}\n" for setting in settings)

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

    def require_standby(self):
        """Make each commit wait for a standby. A standby that is made from this server does so too."""
        sql(self.url(), "ALTER SYSTEM SET synchronous_standby_names = '*'")
        sql(self.url(), "SELECT pg_reload_conf()")
        while sql(self.url(), "SHOW synchronous_standby_names") != [("*",)]:
            time.sleep(0.02)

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
            "server_round_robin = 1\nserver_login_retry = 0\nauth_type = scram-sha-256\nauth_file = users\n"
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


class Relay:
    """A way to a server on which each request takes `delay` seconds longer, and one request can go wrong.

    After `spoil(mark, how)`, the next request that contains the mark meets one of these faults:

    - "answer lost": the server carries it out, and then the connection breaks.
    - "stalled": its last bytes never arrive, and the connection stays open.
    - "late": the client's connection breaks, and the request arrives only after `deliver_late()`.
    """

    def __init__(self, server, url, delay=0.0):
        self._delay = delay
        self._port = server.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{server.port}/", f":{self._listener.getsockname()[1]}/")
        self.fault = None
        self.round_trips = 0

    def spoil(self, mark, how):
        self.fault = (mark, how)

    def deliver_late(self):
        """Send the late request, and return once the server has carried it out."""
        upstream, request = self._late
        with upstream:
            upstream.sendall(request)
            answer = b""
            while not answer.endswith(b"Z\0\0\0\5I"):
                received = upstream.recv(1 << 16)
                assert received, "the server closed the connection"
                answer += received

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._port)) as upstream:
            how = None
            for each in (client, upstream):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, upstream], [], [])[0][0]
                data = source.recv(1 << 16)
                if not data or (source is upstream and how == "answer lost"):
                    return
                if source is upstream:
                    client.sendall(data)
                    continue
                self.round_trips += 1
                time.sleep(self._delay)
                if self.fault and self.fault[0] in data:
                    how, self.fault = self.fault[1], None
                if how == "late":
                    self._late = (upstream.dup(), data)
                    return
                upstream.sendall(data[:-5] if how == "stalled" else data)


def _is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def sql(url, statement, *values):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else None


def unpack_release(folder):
    """Unpack release 0.3.1, the last with schema 1, from git. Python finds it when it runs in `folder`."""
    command = ["git", "archive", "7990c96", "arcaeon_instrument"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parent.parent)
    folder.mkdir()
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    return folder


def new_user(server, url, role, label=""):
    """Make a user in one of the roles of `database roles`, and return its URL."""
    database = url.rpartition("/")[2]
    name = f"{role}{label}_{database}"
    sql(url, f"CREATE USER {name} PASSWORD '{PASSWORD}' IN ROLE arcaeon_{role}")
    return server.url(database, name)
