"""Witnesses for tests, all on loopback: our own server, litewitness, and a lenient stand-in."""

import socket
import subprocess
import sys
import time
from base64 import b64decode, b64encode
from contextlib import ExitStack
from hashlib import sha256

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA44PrivateKey
from helpers import PROJECT, cli, eventually, respond, web_server


class WitnessProcess:
    """Our own server, in a process of its own. Its `key` may publish every namespace."""

    def __init__(self, folder):
        self.folder = folder
        self.port = 0
        self.key = self.add_key("*")

    def add_key(self, *arguments):
        return cli("witness", "add-key", *arguments, "--folder", self.folder).stdout.strip()

    def start(self):
        command = [sys.executable, "-m", "arcaeon_instrument", "witness", "serve"]
        options = ["--folder", self.folder, "--port", str(self.port)]
        self.process = subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True)
        self.process.stdout.readline()
        *_, self.vkey, self.url = self.process.stdout.readline().split()
        self.port = int(self.url.rpartition(":")[2])
        return self

    def kill(self, *_):
        self.process.kill()
        self.process.communicate()

    __enter__ = start
    __exit__ = kill


class LenientWitness(ExitStack):
    """A C2SP witness that accepts a log's first checkpoint whatever the request says, as Omniwitness does.

    It shares no code with the package. `held` maps each origin to its size and cosigned note, and `requests`
    lists the method of every request. Setting `get_status` makes every GET fail with that status. Notes in
    `stale` are served instead of the newest ones. Setting `refusal` to a status and headers refuses all.
    """

    def __init__(self, name="witness.example", *, mldsa=False):
        super().__init__()
        self.name = name
        self.mldsa = mldsa
        self.private_key = (MLDSA44PrivateKey if mldsa else Ed25519PrivateKey).generate()
        typed_key = (b"\6" if mldsa else b"\4") + self.private_key.public_key().public_bytes_raw()
        self.key_id = sha256(name.encode() + b"\n" + typed_key).digest()[:4]
        self.vkey = f"{name}+{self.key_id.hex()}+{b64encode(typed_key).decode()}"
        self.held = {}
        self.stale = {}
        self.requests = []
        self.get_status = None
        self.refusal = None

    def __enter__(self):
        self.url = self.enter_context(web_server(lambda request: self._answer(request)))
        return self

    def cosignature(self, text, seconds):
        """Return the signature line, built from the text of c2sp.org/tlog-cosignature."""
        message = f"cosignature/v1\ntime {seconds}\n{text}".encode()
        if self.mldsa:
            origin, size, root, *_ = text.encode().split(b"\n")
            name = self.name.encode()
            message = b"subtree/v1\n\0" + bytes([len(name)]) + name + seconds.to_bytes(8)
            message += bytes([len(origin)]) + origin + bytes(8) + int(size).to_bytes(8) + b64decode(root)
        value = self.key_id + seconds.to_bytes(8) + self.private_key.sign(message)
        return f"— {self.name} {b64encode(value).decode()}\n"

    def _answer(self, request):
        self.requests.append(request.command)
        body = request.rfile.read(int(request.headers.get("Content-Length", 0))).decode()
        if self.refusal:
            respond(request, b"", *self.refusal)
            return
        status, text = self._add(body) if request.command == "POST" else self._get(request.path)
        respond(request, text.encode(), status)

    def _get(self, path):
        if self.get_status:
            return self.get_status, ""
        for origin, (_, note) in {**self.held, **self.stale}.items():
            if path == f"/{sha256(origin.encode()).hexdigest()}/checkpoint":
                return 200, note
        return 404, ""

    def _add(self, body):
        head, _, note = body.partition("\n\n")
        text = note.partition("\n\n")[0] + "\n"
        origin, size, *_ = text.split("\n")
        if origin in self.held and int(head.split()[1]) != self.held[origin][0]:
            return 409, f"{self.held[origin][0]}\n"
        cosignature = self.cosignature(text, int(time.time()))
        self.held[origin] = (int(size), note + cosignature)
        return 200, cosignature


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
        """Start the witness, and return its public key and its URL."""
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
