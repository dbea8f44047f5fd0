"""The `kpatch replay` command."""

import json
import textwrap
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import click

from kpatch.cli.shared import terminal
from kpatch.cli.shared.install_report import print_json_on_refusal
from kpatch.cli.shared.options import PATH_TYPE, build_context, format_examples, install_options
from kpatch.operations.replay.run import ReplayResult, replay_responses

_COLUMN_WIDTH = 42
_MAX_TEXT_LENGTH = 400


@click.command(
    epilog=format_examples(
        "replay incidents.jsonl", "replay incidents.jsonl --id chatcmpl-81f2 --model /models/kimi"
    )
)
@click.argument("file", type=PATH_TYPE)
@click.option("--id", "id_filter", metavar="ID", help="Replay only the lines whose id contains ID.")
@click.option(
    "--model",
    metavar="DIR",
    type=PATH_TYPE,
    help="The model directory, to use its tokenizer. This runs the tokenizer's code.",
)
@install_options
def run_command(
    file: Path, id_filter: str | None, model: Path | None, as_json: bool, **options: Any
) -> None:
    """Compare the responses of stock and patched vLLM for each model output in FILE."""
    with print_json_on_refusal(as_json):
        install_status, responses = replay_responses(
            build_context(options), file, model=model, id_filter=id_filter
        )
    difference_count = sum(response.differs for response in responses)
    if as_json:
        serialized = [{**response._asdict(), "differs": response.differs} for response in responses]
        terminal.print_json({"replies": serialized, "differing": difference_count})
        return
    terminal.print_line(install_status.install.title)
    for response in responses:
        _print_response(response)
    verb = "differs" if difference_count == 1 else "differ"
    terminal.print_line(
        f"\n{difference_count} of {terminal.format_count(len(responses), 'response')} {verb}."
    )


def _print_response(response: ReplayResult) -> None:
    name = f" ({json.dumps(response.id)[1:-1]})" if response.id else ""
    repairs = f"repairs: {', '.join(response.repairs)}" if response.repairs else "no repair"
    if response.invalid_calls:
        repairs += f"; invalid calls: {', '.join(response.invalid_calls)}"
    terminal.print_line(
        f"\nLine {response.line}{name}: {'differs' if response.differs else 'same'}; {repairs}"
    )
    stock, patched = (
        dict(_iter_response_fields(response.stock)),
        dict(_iter_response_fields(response.patched)),
    )
    rows: list[tuple[str, ...]] = [("", "STOCK", "PATCHED")]
    for label in sorted({*stock, *patched}, key=_get_sort_key):
        texts = stock.get(label, "none"), patched.get(label, "none")
        columns = (textwrap.wrap(text, _COLUMN_WIDTH) for text in _truncate_at_difference(*texts))
        rows += zip_longest([f"  {label}"], *columns, fillvalue="")
    terminal.print_table(rows, no_wrap=True)


def _iter_response_fields(response: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the label and text of each field. Strings are quoted to make whitespace visible."""
    for key in ("error", "reasoning", "content"):
        if response.get(key):
            yield key, json.dumps(response[key], ensure_ascii=False)
    for call_number, call in enumerate(response.get("tool_calls", ()), 1):
        arguments = call["arguments"]
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        if call.get("type") == "custom":
            quoted_input = json.dumps(arguments, ensure_ascii=False)
            yield f"call {call_number}", f"custom {call['name']} {quoted_input}"
        else:
            yield f"call {call_number}", f"{call['name']}({text})"
        yield f"call {call_number} id", str(call["id"])
    if "finish_reason" in response:
        yield "finish", str(response["finish_reason"])


def _get_sort_key(label: str) -> tuple[int, int, str]:
    kind, *rest = label.split()
    rank = ("error", "reasoning", "content", "call", "finish").index(kind)
    return rank, int(rest[0]) if rest else 0, label


def _truncate_at_difference(first: str, second: str) -> list[str]:
    """Truncate both texts around their first difference. `--json` prints them in full."""
    difference_index = next(
        (index for index, (a, b) in enumerate(zip_longest(first, second)) if a != b), 0
    )
    start = (
        0 if difference_index < _MAX_TEXT_LENGTH // 2 else difference_index - _MAX_TEXT_LENGTH // 4
    )
    end = start + _MAX_TEXT_LENGTH
    return [
        "..." * bool(start) + text[start:end] + "..." * (len(text) > end)
        for text in (first, second)
    ]
