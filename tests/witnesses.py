"""Real witness processes, on loopback."""

import socket
import subprocess
import sys
from contextlib import ExitStack

from helpers import PROJECT, cli, eventually


class WitnessProcess:
    def __init__(self, folder):
        self.folder, self.port = folder, 0
        self.key = self.add_key("*")

    def add_key(self, *arguments):
        return cli("witness", "add-key", *arguments, "--folder", self.folder).stdout.strip()

    def start(self):
        command = [
            "-m",
            "arcaeon_instrument",
            "witness",
            "serve",
            "--folder",
            self.folder,
            "--port",
            str(self.port),
        ]
        self.process = subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True)
        self.process.stdout.readline()
        *_, self.vkey, self.url = self.process.stdout.readline().split()
        self.port = int(self.url.rpartition(":")[2])
        return self

    def kill(self, *_):
        self.process.kill()
        self.process.communicate()

    __enter__, __exit__ = start, kill


class Litewitness(ExitStack):
    """The independent C2SP witness that `make test-all` unpacks."""

    programs = PROJECT / "build" / "litewitness" / "usr" / "bin"

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def enrol(self, vkey):
        origin = vkey.partition("+")[0]
        self._run(self.programs / "witnessctl", "add-log", "-db", "w.db", "-origin", origin)
        self._run(self.programs / "witnessctl", "add-key", "-db", "w.db", "-origin", origin, "-key", vkey)

    def start(self):
        """Gives its public key and its URL."""
        self._run("ssh-keygen", "-t", "ed25519", "-N", "", "-f", "wkey")
        self._spawn("ssh-agent", "-D", "-a", "agent")
        eventually((self.folder / "agent").exists)
        self._run("env", "SSH_AUTH_SOCK=agent", "ssh-add", "wkey")
        fingerprint = self._run("ssh-keygen", "-l", "-f", "wkey.pub").split()[1]
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        options = ["-db", "w.db", "-ssh-agent", "agent", "-key", fingerprint, "-listen", f"127.0.0.1:{port}"]
        self._spawn(self.programs / "litewitness", "-name", "example.com/lite", *options)

        def listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        eventually(listening)
        return (self.folder / "wkey.pub").read_text().split()[1], f"http://127.0.0.1:{port}"

    def _run(self, *command):
        return subprocess.run(command, cwd=self.folder, check=True, capture_output=True, text=True).stdout

    def _spawn(self, *command):
        process = subprocess.Popen(
            command, cwd=self.folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        self.callback(process.wait)
        self.callback(process.terminate)
