"""Check that vLLM's /metrics route reports the patches of this install."""

import asyncio
import re

from fastapi import FastAPI

from .._lookup import import_definition
from ..kimi.checks.harness.asgi_client import send_asgi_request


def check() -> str:
    app = FastAPI()
    import_definition(
        "entrypoints.serve.instrumentator.metrics:attach_router", containing="/metrics"
    )(app)
    _, text = asyncio.run(send_asgi_request(app, "/metrics"))
    match = re.search(
        r'^kpatch_info\{fingerprint="(\w+)",.*patches="[^"]*server-info', text, re.MULTILINE
    )
    if match is None:
        raise AssertionError("/metrics has no kpatch_info that lists server-info")
    return f"/metrics reports the fingerprint {match[1]}"
