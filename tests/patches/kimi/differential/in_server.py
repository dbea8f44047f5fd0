"""The part of the differential test that runs in the server's process."""

import json

from patches.kimi.checks.harness import asgi_client
from patches.kimi.checks.harness.api_conversion import REQUEST_CONVERTERS
from patches.kimi.checks.harness.builders import ALL_TOKENS
from patches.kimi.checks.harness.fake_engine import Output


async def get_responses(served, cases):
    return [await get_response(served, **case) for case in cases]


async def get_response(served, api, request, output, finish, step):
    """Return the response in the chat format, or {"error": ...}.

    `step` is the number of tokens in each engine step, or None for a non-streaming request.
    """
    served.core.set_script(Output(output, finish), step or ALL_TOKENS)
    body = {**REQUEST_CONVERTERS[api](request), "model": "kimi", "stream": bool(step)}
    try:
        status, text = await asgi_client.send_asgi_request(served.app, asgi_client.PATHS[api], body)
        assert status == 200, text
        events = asgi_client.parse_events(text) if step else []
        body = asgi_client.assemble_response(api, events) if step else json.loads(text)
        assert body.get("status") != "failed", body["error"]
        # Only /v1/responses has a status for each call.
        items = (events[-1].get("response", {}) if step else body).get("output", ())
        incomplete_ids = [item.get("call_id") for item in items if item["status"] == "incomplete"]
        return {**asgi_client.normalize_response(api, body), "incomplete_ids": incomplete_ids}
    except Exception as error:  # stock vLLM sometimes sends a response that a client cannot parse
        return {"error": repr(error)}
