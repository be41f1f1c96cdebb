"""The bearer keys that senders need. Each key decides the namespace and the principal of its spans.

The store keeps only a key's digest. This module does not need the `server` extra, so keys can be managed
without it.
"""

import hmac
import re
import secrets
from hashlib import sha256

import msgspec

from arcaeon_instrument._internal.adapters.receiver.intake import Sender
from arcaeon_instrument._internal.ledger.names import checked_namespace
from arcaeon_instrument._internal.recording.options import checked_label
from arcaeon_instrument._internal.servers import Refusal
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument.errors import InvalidInputError

_ID = re.compile("[0-9a-f]{8}")
_BEARER = re.compile(rf"(?i:bearer) +(ark_({_ID.pattern})_[0-9a-f]{{48}})\s*")


class Grant(msgspec.Struct):
    """This is what the store keeps of a key."""

    id: str
    namespace: str
    principal: str
    digest: str


def add_key(store: Store, namespace: str, principal: str | None) -> str:
    """Return a new key. It cannot be shown again later."""
    store.check_spelling(checked_namespace(namespace))
    principal = checked_label("principal", principal or f"agent://{namespace}")
    store.writer(namespace).settle()  # This creates the store, with private permissions.
    key_id = secrets.token_hex(4)
    key = f"ark_{key_id}_{secrets.token_hex(24)}"
    grant = Grant(key_id, namespace, principal, _digest(key))
    store.key_values("access").write(key_id, msgspec.json.encode(grant))
    return key


def revoke_key(store: Store, key_id: str) -> None:
    if _grant(store, key_id) is None:
        raise InvalidInputError("no key has that id; `serve keys` lists them")
    store.key_values("access").remove(key_id)


def grants(store: Store) -> list[Grant]:
    return [grant for name in store.key_values("access").names() if (grant := _grant(store, name))]


def authenticate(store: Store, authorization: str) -> Sender:
    """Return the sender whose key is in an `Authorization` header, or refuse the request."""
    given = _BEARER.fullmatch(authorization)
    grant = _grant(store, given[2]) if given else None
    if not (given and grant and hmac.compare_digest(grant.digest, _digest(given[1]))):
        raise Refusal(401, "a bearer key from `serve add-key` is needed")
    return Sender(grant.namespace, grant.principal)


def _grant(store: Store, key_id: str) -> Grant | None:
    saved = store.key_values("access").read(key_id) if _ID.fullmatch(key_id) else None
    try:
        return msgspec.json.decode(saved, type=Grant) if saved else None
    except (ValueError, msgspec.MsgspecError):
        raise InvalidInputError(f"the bearer key {key_id} is damaged in {store.location}") from None


def _digest(key: str) -> str:
    return sha256(key.encode()).hexdigest()
