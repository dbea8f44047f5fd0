"""Test that the text of an attached file reaches the prompt in every supported encoding."""

import base64
from urllib.parse import quote

import pytest

from tests.harness.serving import APIS, build_user_message

from .test_history import render_turns

TEXT = "café;50% + 1 #2???>>>\r\n" * 4
UTF_8 = TEXT.encode()
PDF = b"%PDF-1.4\n%%EOF\n"
PLACEHOLDER_SUFFIX = "was attached here, which this model cannot read.]"


def encode_base64(content):
    return base64.b64encode(content).decode()


def make_data_url(media_type, content):
    return f"data:{media_type};base64,{encode_base64(content)}"


def render_file(server, api, data):
    file = {"filename": "a", "file_data": data}
    source = {"type": "base64", "data": data}
    part = {
        "chat": {"type": "file", "file": file},
        "responses": {"type": "input_file", **file},
        "messages": {"type": "document", "title": "a", "source": source},
    }[api]
    (turn,) = render_turns(server, api, build_user_message([part]))
    return turn.removeprefix("user: ")


TEXT_FILES = {
    "bare-base64": encode_base64(UTF_8),
    "line-breaks": base64.encodebytes(UTF_8).decode().replace("\n", "\r\n"),
    "url-safe-unpadded": base64.urlsafe_b64encode(UTF_8).decode().rstrip("="),
    "percent-encoded": f"data:text/csv,{quote(TEXT)}",
    "unescaped": f"data:,{TEXT}",
    "percent-encoded-base64": f"data:;base64,{quote(encode_base64(UTF_8))}",
    "percent-encoded-latin-1": f"data:text/csv;charset=latin1,{quote(TEXT, encoding='latin-1')}",
    "upper-case": f"DATA:TEXT/CSV;BASE64,{encode_base64(UTF_8)}",
    "bom": make_data_url("text/csv;charset=utf-8", TEXT.encode("utf-8-sig")),
    "windows-1252": make_data_url('text/csv; charset="Windows-1252"', TEXT.encode("cp1252")),
    "utf-16": make_data_url("text/csv;charset=utf-16", TEXT.encode("utf-16")),
    "octet-stream": make_data_url("application/octet-stream", UTF_8),
    "windows-csv-type": make_data_url("application/vnd.ms-excel", UTF_8),
    "svg": make_data_url("image/svg+xml", UTF_8),
}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("name", TEXT_FILES)
def test_text_file_is_decoded(server, api, name):
    assert render_file(server, api, TEXT_FILES[name]) == f"[File: a]\n{TEXT}"


@pytest.mark.parametrize("api", APIS)
def test_undeclared_latin_1_is_escaped(server, api):
    data = encode_base64("café,4711".encode("latin-1"))
    assert render_file(server, api, data) == "[File: a]\ncaf\\xe9,4711"


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("data", "description"),
    [
        (encode_base64(PDF), "PDF"),
        (make_data_url("application/octet-stream", PDF), "PDF"),
        (encode_base64(b"PK\x03\x04\x14\x00"), "file"),
        (make_data_url("image/png", b"\x89PNG\r\n"), "file"),
        (make_data_url("text/plain;charset=unknown", UTF_8), "file"),
        ("not base64!", "file"),
        ("data:text/plain", "file"),
    ],
)
def test_unreadable_file_becomes_placeholder(server, api, data, description):
    assert render_file(server, api, data) == f'[A {description} "a" {PLACEHOLDER_SUFFIX}'


def test_data_url_in_url_field_is_decoded(server):
    url = make_data_url("text/plain", UTF_8)
    for api, part in (
        ("responses", {"type": "input_file", "file_url": url}),
        ("messages", {"type": "document", "source": {"type": "url", "url": url}}),
    ):
        assert render_turns(server, api, build_user_message([part])) == [f"user: [File]\n{TEXT}"]


def test_document_charset_is_used(server):
    data = encode_base64(TEXT.encode("latin-1"))
    source = {"type": "base64", "media_type": "text/plain; charset=ISO-8859-1", "data": data}
    document = {"type": "document", "source": source}
    assert render_turns(server, "messages", build_user_message([document])) == [
        f"user: [File]\n{TEXT}"
    ]
