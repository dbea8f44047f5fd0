"""Convert documents, files and the results of another provider's tools to text for the model."""

import base64
import contextlib
import json
import re
from typing import Any
from urllib.parse import unquote_to_bytes

_CHARSET = re.compile(r'charset="?([\w.:-]+)')
_BINARY_MEDIA_TYPE = re.compile(r"application/pdf|audio/|image/(?!svg)")
_PDF_SIGNATURE = "%PDF-"


def format_file(name: object, media_type: object, data: object) -> str:
    """Return the text of a file whose `data` is base64 or a data URL, or a note if it is binary."""
    media_type, text = str(media_type).lower(), None
    with contextlib.suppress(ValueError, LookupError):  # invalid base64, or an unknown charset
        if is_data_url(data):
            header, payload = str(data).split(",", 1)
            media_type = header.lower().removeprefix("data:")
            content = unquote_to_bytes(payload)
            is_base64 = media_type.rstrip().endswith("base64")
            text = _decode_text(_decode_base64(content) if is_base64 else content, media_type)
        elif data and isinstance(data, str):
            text = _decode_text(_decode_base64(data.encode()), media_type)
    has_pdf_signature = text is not None and text.startswith(_PDF_SIGNATURE)
    if not (
        text is None or "\0" in text or has_pdf_signature or _BINARY_MEDIA_TYPE.match(media_type)
    ):
        return add_heading("File", [name], text)
    is_pdf = has_pdf_signature or "/pdf" in media_type or str(name).lower().endswith(".pdf")
    description = ("PDF" if is_pdf else "file") + (f' "{name}"' if name else "")
    return f"[A {description} was attached here, which this model cannot read.]"


def is_data_url(value: object) -> bool:
    return isinstance(value, str) and value[:5].lower() == "data:"


def _decode_base64(encoded: bytes) -> bytes:
    """Accept line breaks, the URL-safe alphabet and missing padding."""
    digits = b"".join(line.strip() for line in encoded.splitlines()).rstrip(b"=")
    return base64.b64decode(digits + b"=" * (-len(digits) % 4), altchars=b"-_", validate=True)


def _decode_text(content: bytes, media_type: str) -> str:
    """Decode with the charset of `media_type`, or UTF-8. An invalid byte becomes its hex escape."""
    charset = match[1] if (match := _CHARSET.search(media_type)) else "utf-8"
    return content.decode(charset, "backslashreplace").removeprefix("\ufeff")


def format_tool_reference(reference: dict[str, Any]) -> str:
    """Return a tool search result as text. The name suffices: Kimi's prompt has all tools."""
    return f"[Tool available: {reference.get('tool_name') or reference.get('name')}]"


def add_heading(kind: str, labels: list[object], text: str) -> str:
    """Return `text` after a heading line that has `kind` and the non-empty `labels`."""
    title = " | ".join(str(label) for label in labels if label)
    return f"[{kind}: {title}]\n{text}" if title else f"[{kind}]\n{text}"


def to_json_text(value: object) -> str:
    """Return a string unchanged, and any other `value` as JSON without its opaque data."""
    return (
        value
        if isinstance(value, str)
        else json.dumps(remove_opaque_data(value), ensure_ascii=False)
    )


def remove_opaque_data(value: Any) -> Any:
    """Return a copy of `value` without encrypted fields, and with base64 files as text."""
    if isinstance(value, list):
        return list(map(remove_opaque_data, value))
    if is_data_url(value) and ";base64," in value[:100]:
        return format_file(None, None, value)
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return format_file(None, value.get("media_type"), value.get("data"))
    return {
        key: remove_opaque_data(item)
        for key, item in value.items()
        if not key.startswith("encrypted_") and key != "cache_control"
    }
