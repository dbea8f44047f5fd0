"""Query /v1/models to check the URL and the API key, and to select a served model."""

import json
from typing import NamedTuple

from kpatch.checks.http.endpoint import (
    API_KEY_VARIABLES,
    Endpoint,
    HttpResponse,
    RequestFailedError,
)
from kpatch.errors import KpatchError, suggest_name


class ServedModel(NamedTuple):
    name: str
    context_length: int | None
    has_rust_frontend: bool = False


def choose_model(endpoint: Endpoint, requested_name: str | None) -> ServedModel:
    """Return the served model named `requested_name`, or the first model if that is None."""
    try:
        response = endpoint.send("/v1/models")
    except RequestFailedError as error:
        raise KpatchError(
            str(error),
            hint="Check --url, and that the server has finished starting. No proxy is used.",
        ) from None
    cards = _parse_model_cards(endpoint, response)
    if requested_name is not None and requested_name not in cards:
        raise KpatchError(
            f"{endpoint.url} serves no model `{requested_name}`.",
            hint=suggest_name(requested_name, cards),
        )
    name = next(iter(cards)) if requested_name is None else requested_name
    context_length = cards[name].get("max_model_len")
    return ServedModel(
        name,
        context_length if isinstance(context_length, int) else None,
        cards[name].get("owned_by") == "vllm-frontend-rs",
    )


def check_authorization(endpoint: Endpoint, response: HttpResponse) -> None:
    """Raise `KpatchError` if `response` has the status 401 or 403."""
    if response.status in (401, 403):
        problem = "refused the API key" if endpoint.api_key else "requires an API key"
        raise KpatchError(
            f"{endpoint.url} {problem} (HTTP {response.status}).",
            hint=f"Set the server's API key in {' or '.join(API_KEY_VARIABLES)}; the first has "
            "priority.",
        )


def _parse_model_cards(endpoint: Endpoint, response: HttpResponse) -> dict[str, dict[str, object]]:
    check_authorization(endpoint, response)
    if 300 <= response.status < 400:
        raise KpatchError(
            f"{endpoint.url} redirects (HTTP {response.status}). kpatch follows no redirect, to "
            "protect the API key.",
            hint="Set --url to the final address of the server; it may need https.",
        )
    try:
        cards = {str(card["id"]): card for card in json.loads(response.text)["data"]}
    except (ValueError, TypeError, KeyError, RecursionError):
        cards = {}
    if response.status != 200 or not cards:
        summary = HttpResponse(response.status, endpoint.redact_api_key(response.text)).summary
        raise KpatchError(
            f"{endpoint.url}/v1/models did not list a model; it returned {summary}.",
            hint="That HTML comes from a gateway or a login page. Set --url to vLLM's address."
            if response.is_html
            else "Set --url to vLLM's base URL, and wait until the server has started.",
        )
    return cards
