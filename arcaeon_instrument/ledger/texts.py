"""Text that can be stored, from text and errors that may not be."""


def storable(text: str) -> str:
    """With any lone surrogate spelled out, since UTF-8 has no bytes for one."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-8", "backslashreplace").decode()
    return text


def type_name(value: object) -> str:
    return storable(type(value).__name__)


def error_text(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = "<its message cannot be printed>"
    return f"{type_name(error)}: {message}" if message else type_name(error)
