"""What a person's answer to a pause means."""

import re
from typing import Any

from arcaeon_instrument.recording.events import ABSENT

_VERDICTS = {
    **dict.fromkeys(
        ("approve", "approved", "accept", "accepted", "yes", "y", "ok", "confirm", "allow", "true"),
        "approved",
    ),
    **dict.fromkeys(
        ("reject", "rejected", "deny", "denied", "decline", "no", "n", "cancel", "ignore", "false"),
        "rejected",
    ),
    **dict.fromkeys(("edit", "edited", "update", "modify"), "edited"),
}
_SAYS_WHICH = ("type", "action", "decision", "verdict", "approved", "approve")
_HOLDS_ARGUMENTS = ("edited_action", "args", "arguments", "data")
_INTERRUPT_ID = re.compile("[0-9a-f]{32}")


def answer_to(resume: Any, interrupt: str, position: int | None, asked: int) -> Any:
    """This pause's part of the graph's resume value. It has `position` among `asked` at once."""
    if isinstance(resume, dict) and resume and all(_INTERRUPT_ID.fullmatch(str(key)) for key in resume):
        resume = resume.get(interrupt, ABSENT)
    answers = resume.get("decisions") if isinstance(resume, dict) else resume
    if isinstance(answers, list) and (position is not None or len(answers) == 1):
        return answers[position or 0] if len(answers) == asked else ABSENT
    return resume


def meaning_of(answer: Any) -> tuple[str, dict[str, Any]]:
    """The verdict, and what an edit changed. Any answer that is not plain is `answered`."""
    words = [answer[key] for key in _SAYS_WHICH if key in answer] if isinstance(answer, dict) else [answer]
    verdicts = {
        _VERDICTS.get(str(word).strip().lower()) if isinstance(word, str | bool) else None for word in words
    }
    verdict = (verdicts.pop() if len(verdicts) == 1 else None) or "answered"
    if verdict != "edited" or not isinstance(answer, dict):
        return verdict, {}
    rest = {key: value for key, value in answer.items() if key not in _SAYS_WHICH}
    edited = next((answer[key] for key in _HOLDS_ARGUMENTS if key in answer), rest)
    if isinstance(edited, dict) and "args" in edited:
        return verdict, {"arguments": edited["args"], "tool": edited.get("name", edited.get("action"))}
    return verdict, {"arguments": edited}
