"""Decrypting a folder as docs/format.md describes it, with none of the package's code.

A test that looks for a secret has to see inside whatever is encrypted, or it would pass whatever was stored.
So this module reads journals, torn lines and the inbox's free pages too.
"""

import base64
import json
import os
import re
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes, hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
LINE = re.compile(
    rb'(?P<header>\{"key":"(?P<key>[0-9a-f]{32})"[^\n{]*?),"encrypted":"(?P<data>[A-Za-z0-9+/=]*)(?P<end>"\})?'
)
SPANS = re.compile(rb"encrypted spans:(?=(.{16})(.{12})(.{1,4096}))", re.DOTALL)

# Every data key that was ever seen stays here, so that destroying one hides nothing from a later search.
_secrets = {}


def decrypted(path):
    """Returns the plaintext of each encrypted piece under a folder or in a file, one to a line."""
    path = Path(path).absolute()
    files = [each for each in (path, *sorted(path.rglob("*"))) if each.is_file()]
    privates = [*path.rglob("private"), *(each for each in (path, *path.parents) if each.name == "private")]
    for private in privates:
        _learn_keys(private)
    pieces = []
    for file in files:
        pieces += _envelopes_in(file)
        if file.name.startswith("inbox.sqlite"):
            pieces += _spans_in(file)
    return b"".join(piece + b"\n" for piece in pieces)


def reencrypted(file, change):
    """Returns a content file in which each envelope has been changed, and then encrypted properly."""
    decrypted(file)

    def changed(line):
        cipher, data = AESGCM(_secrets[line["key"].decode()]), base64.b64decode(line["data"])
        envelope = change(cipher.decrypt(data[:12], data[12:], line["header"]))
        data = data[:12] + cipher.encrypt(data[:12], envelope, line["header"])
        return b'%b,"encrypted":"%b"}' % (line["header"], base64.b64encode(data))

    return LINE.sub(changed, file.read_bytes())


def _learn_keys(private):
    supplied = os.environ.get("ARCAEON_CONTENT_KEY", "")
    key_files = [each for each in (private / "content.key", Path(supplied)) if os.path.isfile(each)]
    texts = re.findall(r"x25519-private:(\w+)", " ".join([supplied, *map(Path.read_text, key_files)]))
    content_keys = [X25519PrivateKey.from_private_bytes(bytes.fromhex(text)) for text in texts]
    for file in private.glob("keyring/keys/*/*"):
        for line in file.read_bytes().split(b"\n"):
            for content_key in content_keys:
                with suppress(ValueError, InvalidTag):
                    record = json.loads(line)
                    if record["id"] not in _secrets:
                        info = b"arcaeon data key\n" + record["id"].encode()
                        wrapped = base64.b64decode(record["wrapped"])
                        _secrets[record["id"]] = SUITE.decrypt(wrapped, content_key, info)


def _envelopes_in(file):
    for line in LINE.finditer(file.read_bytes()):
        secret = _secrets.get(line["key"].decode())
        assert secret, f"{file} has an envelope that cannot be searched, because its key is not known"
        data = base64.b64decode(line["data"][: len(line["data"]) // 4 * 4])
        if len(data) > 12:
            yield _without_checking(secret, data[:12], data[12 : -16 if line["end"] else None])


def _spans_in(file):
    kept = file.parent.parent / "inbox.key"
    keys = [os.environ.get("ARCAEON_INBOX_KEY", "").encode(), kept.exists() and kept.read_bytes().strip()]
    found = SPANS.findall(file.read_bytes())
    if file.name == "inbox.sqlite":  # A large value lies on several pages, so it is also read through SQLite.
        with tempfile.TemporaryDirectory() as folder:
            for each in file.parent.glob("inbox.sqlite*"):
                shutil.copy(each, folder)
            with closing(sqlite3.connect(f"{folder}/inbox.sqlite")) as inbox, suppress(sqlite3.Error):
                values = [notes[16:] for (notes,) in inbox.execute("SELECT notes FROM parcels")]
                found += [(value[:16], value[16:28], value[28:]) for value in values]
    for key in filter(None, keys):
        for salt, nonce, data in found:
            yield _without_checking(
                HKDF(hashes.SHA256(), 32, salt, b"arcaeon inbox").derive(key), nonce, data
            )


def _without_checking(secret, nonce, ciphertext):
    """GCM encrypts in counter mode from block 2, so this also reads a piece whose end is torn off."""
    return Cipher(algorithms.AES(secret), modes.CTR(nonce + b"\0\0\0\2")).decryptor().update(ciphertext)
