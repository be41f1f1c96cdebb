"""RFC 3161: an authority's signed word that a file existed at a time. It needs the `anchors` extra."""

from hashlib import sha256

from cryptography import x509
from rfc3161_client import (
    HashAlgorithm,
    TimestampRequestBuilder,
    TimeStampResponse,
    VerificationError,
    VerifierBuilder,
    decode_timestamp_response,
)

from arcaeon_instrument.errors import InvalidInputError, WitnessError
from arcaeon_instrument.proof.witnesses.connection import Connection


def stamp(data: bytes, authority: Connection) -> bytes:
    builder = TimestampRequestBuilder().data(data).hash_algorithm(HashAlgorithm.SHA256)
    request = builder.cert_request(cert_request=True).nonce(nonce=True).build()
    headers = {"Content-Type": "application/timestamp-query"}
    answer = authority.request("POST", "", content=request.as_bytes(), headers=headers)
    if answer.status != 200:
        raise WitnessError(f"it answered {answer.status}")
    try:
        if _of(answer.body, data).tst_info.nonce != request.nonce:
            raise InvalidInputError("it answers another request")
    except InvalidInputError as error:
        raise WitnessError(f"its answer cannot be used: {error}") from None
    return answer.body


def time_in(token: bytes, data: bytes, roots: bytes | None) -> float:
    """With `roots`, in PEM, the authority's signature and certificates are checked as of that time."""
    response = _of(token, data)
    if roots is not None:
        try:
            builder = VerifierBuilder()
            for root in x509.load_pem_x509_certificates(roots):
                builder = builder.add_root_certificate(root)
            builder.build().verify_message(response, data)
        except (VerificationError, ValueError) as error:
            raise InvalidInputError(f"it does not verify under those roots ({error})") from None
    return response.tst_info.gen_time.timestamp()


def _of(token: bytes, data: bytes) -> TimeStampResponse:
    try:
        response = decode_timestamp_response(token)
        imprint = response.tst_info.message_imprint.message
    except ValueError as error:
        raise InvalidInputError(f"it is not a granted timestamp ({error})") from None
    if imprint != sha256(data).digest():
        raise InvalidInputError("it is the SHA-256 timestamp of another file")
    return response
