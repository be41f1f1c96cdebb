"""Judging a call from what was recorded of it, which may be masked, cut or gone."""

from typing import Any

from arcaeon_instrument.ledger.digests import is_fingerprint
from arcaeon_instrument.policy.policy import NOT_KNOWN, OBSCURED, UNKNOWN, CallPolicy, Verdict

_STAND_INS = ("[masked:", "<not recorded", "<cycle>", " that cannot be printed>")


def judge_recorded(
    policy: CallPolicy, principal: str, tool: str, schema: str | None, arguments: Any
) -> Verdict:
    """Never "allowed" unless the arguments are there as they were passed."""
    arguments = UNKNOWN if is_fingerprint(arguments) else arguments
    verdict = policy.judge(principal, tool, schema, arguments, _is_obscured)
    if verdict.verdict == "allowed" and (arguments is UNKNOWN or _is_obscured(arguments)):
        return Verdict("unknown", verdict.rule, NOT_KNOWN if arguments is UNKNOWN else OBSCURED)
    return verdict


def _is_obscured(value: Any) -> bool:
    if type(value) is dict:
        return is_fingerprint(value) or any(map(_is_obscured, (*value, *value.values())))
    if type(value) is list:
        return any(map(_is_obscured, value))
    return type(value) is str and any(each in value for each in _STAND_INS)
