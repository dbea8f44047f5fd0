"""Count the response cases that pass through /v1/chat/completions of a real `vllm serve`.

    python -m benchmarks.replies.score [--frontends stock rust patched]

Every front end gets the same requests, tokenizer, chat template and scripted engine.
"""

import argparse
import copy
import json

from benchmarks.frontend.servers import add_server_options, start_frontends
from kpatch.patches.kimi.checks.harness import asgi_client
from kpatch.paths import PATCHES
from tests.harness.serving import build_request_body
from tests.patches.kimi.test_cases import CASES, assert_matches

# Unlike Moonshot's template, this one can also let the model open the think block.
_TEMPLATE_FLAG = f"--chat-template={PATCHES / 'kimi/checks/harness/template.jinja'}"
# Whether the response is streamed, and the fraction of wrong drafts: 4 tokens per step, or 1.
_MODES = ((False, 0), (True, 0), (True, 1))
_STEP_SECONDS = 0.002  # Without a delay, a front end would merge the steps.


class UnrunnableCaseError(Exception):
    """A request that only the benchmark needs has failed, so the case has no result."""


def post_request(frontend, path, **body):
    with frontend.open_url(path, {"model": "kimi", **body}) as response:
        return response.read().decode()


def query_field(frontend, path, field, **body):
    """Return `field` of the response to a request that is not a part of any case."""
    try:
        return json.loads(post_request(frontend, path, **body))[field]
    except (AssertionError, KeyError) as error:
        raise UnrunnableCaseError(f"{path} did not return `{field}`: {error}") from error


def build_body(frontend, case, draft_error_rate):
    """Return the request of `case`, with the text that selects its script."""
    script = frontend.store_script(
        case["output"], draft_error_rate=draft_error_rate, delay=_STEP_SECONDS
    )
    body = copy.deepcopy(build_request_body(case["request"]))
    body["messages"][-1]["content"] += f" {script}"
    if case["finish"] == "length":
        usage = query_field(frontend, "/v1/completions", "usage", prompt=script, max_tokens=20_000)
        body["max_tokens"] = usage["completion_tokens"] - 1  # all but the end-of-turn token
    return body


def get_choices(frontend, body, is_streaming):
    """Send `body`, and return its normalized choices."""
    text = post_request(frontend, asgi_client.PATHS["chat"], **body, stream=is_streaming)
    chunks = asgi_client.parse_events(text) if is_streaming else [json.loads(text)]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    responses = [
        {"choices": [choice for choice in choices if choice["index"] == index]}
        for index in range(body.get("n", 1))
    ]
    if is_streaming:
        responses = [asgi_client.assemble_response("chat", [response]) for response in responses]
    return [asgi_client.normalize_response("chat", response) for response in responses]


def assert_prompt_matches(frontend, case):
    body = build_body(frontend, case, 0) | {"return_token_ids": True}
    token_ids = query_field(frontend, asgi_client.PATHS["chat"], "prompt_token_ids", **body)
    prompt = query_field(frontend, "/detokenize", "prompt", tokens=token_ids)
    assert all(text in prompt for text in case["prompt_has"]), "the prompt lacks a text"
    assert not any(text in prompt for text in case.get("prompt_lacks", ())), "extra prompt text"


def run_case(frontend, case):
    """Return "passes", "fails" or "cannot run", and the reason for the last two."""
    expected = case["expect"] if isinstance(case["expect"], list) else [case["expect"]]
    choices = None
    try:
        for is_streaming, draft_error_rate in _MODES:
            body = build_body(frontend, case, draft_error_rate)
            choices = get_choices(frontend, body, is_streaming)
            assert_matches(expected, choices, exact=False)
        if "prompt_has" in case:
            assert_prompt_matches(frontend, case)
    except UnrunnableCaseError as error:
        return "cannot run", str(error)
    except (AssertionError, LookupError) as error:  # A malformed stream causes a LookupError.
        assert frontend.is_healthy, f"{case['name']} stopped the server:\n{frontend.log[-3000:]}"
        return "fails", str(error) or json.dumps(choices)
    return "passes", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_server_options(parser)
    options, rows = parser.parse_args(), []
    for name in options.frontends:
        counts = dict.fromkeys(("passes", "fails", "cannot run"), 0)
        with start_frontends([name], "k2", options.reference, _TEMPLATE_FLAG) as (frontend,):
            for case in CASES:
                outcome, reason = run_case(frontend, case)
                counts[outcome] += 1
                if reason:
                    print(f"{name}: {case['name']} {outcome}: {reason[:200]}", flush=True)
        rows.append(f"| {name} | {' | '.join(map(str, counts.values()))} |")
    print("\n| Front end | Pass | Fail | Cannot run |\n|---|--:|--:|--:|", *rows, sep="\n")


if __name__ == "__main__":
    main()
