"""The server process behind `Server`. It runs in vLLM's interpreter.

It reads one JSON line per call from stdin, and writes one JSON line per result to stdout.
"""

import argparse
import asyncio
import importlib
import inspect
import itertools
import json
import os
import runpy
import sys
import traceback
from unittest import mock

import bootstrap

# isort: split
import clients

from patches.kimi.checks.harness.api_conversion import REQUEST_CONVERTERS
from patches.kimi.checks.harness.builders import ALL_TOKENS
from patches.kimi.checks.harness.fake_engine import Output


def build_script(case):
    """Return a function that gives the model output for a request.

    `case` has the keys "output" (a list if n > 1) and "finish". Its optional key "output_json" is
    the output for a request that has a JSON grammar.
    """
    choice_indexes = itertools.count()

    def get_output(request):
        grammar = request.sampling_params.structured_outputs
        texts = (grammar and grammar.json and case.get("output_json")) or case["output"]
        return Output(
            texts[next(choice_indexes)] if isinstance(texts, list) else texts, case["finish"]
        )

    return get_output


class Worker:
    def __init__(self):
        self.settings = self.components = None

    async def get_server(self, settings):
        """Return the server for `settings`. Start a new one if the settings have changed."""
        if settings != self.settings:
            self.settings, self.components = settings, await bootstrap.start_test_server(**settings)
        return self.components

    async def send_request(self, settings, api, case, body, step):
        """Send `body` through `api`. `step` is the tokens per step, or None for non-streaming."""
        components = await self.get_server(settings)
        components.core.set_script(build_script(case), step or ALL_TOKENS)
        request = clients.CLIENTS[api](components.app, REQUEST_CONVERTERS[api](body), bool(step))
        result = await asyncio.wait_for(request, 120)
        return {
            **result,
            "prompt": components.core.decode(components.core.request.prompt_token_ids),
        }

    async def run_function(self, settings, script, function, arguments):
        result = runpy.run_path(script)[function](await self.get_server(settings), **arguments)
        return await result if inspect.isawaitable(result) else result

    async def encode_text(self, settings, text):
        return (await self.get_server(settings)).core.encode(text)

    async def call_parser(self, settings, kind, method, arguments):
        """Call `method` on a new instance of the registered parser of this `kind`.

        An argument of the form {"ids": text} is replaced with the token ids of that text.
        """
        from vllm.parser import ParserManager

        components = await self.get_server(settings)
        combined = ParserManager.get_parser("kimi_k2", "kimi_k2", enable_auto_tools=True)
        parser = getattr(combined, f"{kind}_parser_cls")(components.core.llm.renderer.tokenizer)
        values = [
            components.core.encode(argument["ids"]) if isinstance(argument, dict) else argument
            for argument in arguments
        ]
        result = getattr(parser, method)(*values)
        return result.model_dump() if hasattr(result, "model_dump") else result

    async def run_check(self, module):
        """Run the check in `module` in a thread, because it needs its own event loop."""
        return await asyncio.to_thread(importlib.import_module(f"patches.{module}").check)

    async def choose_frontend(self, **arguments):
        """Return the front end that `auto` selects if Rust is available, and vLLM's log line."""
        components = await self.get_server({})
        from vllm.entrypoints.launchers import frontend_selection as selection

        namespace = argparse.Namespace(**{**vars(components.app.state.args), **arguments})
        namespace.reasoning_parser = ""
        namespace.structured_outputs_config = type(namespace.structured_outputs_config)()
        facts = selection.ModelFacts("generate", False, False, False)
        with (
            mock.patch.dict(os.environ, VLLM_USE_RUST_FRONTEND="auto"),
            mock.patch.object(selection, "lookup_model_facts", return_value=facts),
            mock.patch.object(selection, "rust_dry_run", return_value=None),
            mock.patch.object(selection.logger, "info") as info,
        ):
            selection.select_frontend(namespace, headless=False)
            frontend = {"0": "python", "1": "rust"}[os.environ["VLLM_USE_RUST_FRONTEND"]]
        message, *values = info.call_args.args
        return frontend, message % tuple(values)


async def main():
    result_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout, which would corrupt the results.
    worker = Worker()
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            result = getattr(worker, name)(**arguments)
            response = {"result": await result if inspect.isawaitable(result) else result}
        except Exception:
            response = {"error": traceback.format_exc(limit=-6)}
        print(json.dumps(response), file=result_file, flush=True)


if __name__ == "__main__":
    asyncio.run(main())
