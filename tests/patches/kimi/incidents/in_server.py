"""Functions for `run_in_server`: they run in vLLM's interpreter."""

import argparse
import copy
import json
import os
from unittest import mock

from prometheus_client import REGISTRY
from vllm._kpatch.kimi.runtime.incidents import recorder, reporter
from vllm._kpatch.server_info import reporting

from patches.kimi.checks.harness import asgi_client
from patches.kimi.checks.harness.api_conversion import REQUEST_CONVERTERS
from patches.kimi.checks.harness.builders import ALL_TOKENS, expand_markers
from patches.kimi.checks.harness.fake_engine import Output


def get_counts():
    """Return the counts of repairs by kind, and of invalid calls by reason."""
    reporter.get_validation_queue().wait_until_idle()
    names = ["kpatch_repairs_total", "kpatch_invalid_calls_total"]
    return {
        sample.labels.get("kind") or sample.labels["reason"]: sample.value
        for family in REGISTRY.restricted_registry(names).collect()
        for sample in family.samples
    }


async def observe_request(server, api, body, output, step, file):
    """Send a request, and return the response id, the counter increments and the log messages."""
    server.core.set_script(Output(expand_markers(output)), step or ALL_TOKENS)
    request = {**REQUEST_CONVERTERS[api](body), "model": "kimi", "stream": bool(step)}
    initial_counts = get_counts()
    with (
        mock.patch.dict(os.environ, KPATCH_INCIDENTS=file),
        mock.patch.multiple(reporter._REPAIR_LOG, _window_end=0, _suppressed_count=0),
        mock.patch.multiple(reporter._INVALID_CALL_LOG, _window_end=0, _suppressed_count=0),
        mock.patch.object(reporter.logger, "warning") as log,
    ):
        status, text = await asgi_client.send_asgi_request(
            server.app, asgi_client.PATHS[api], request
        )
        counts = get_counts()
    assert status == 200, text
    if file:
        recorder._get_incident_file(file).wait_until_written()
    payload = asgi_client.parse_events(text)[0] if step else json.loads(text)
    increments = {
        kind: count - initial_counts.get(kind, 0)
        for kind, count in counts.items()
        if count != initial_counts.get(kind, 0)
    }
    log_messages = [call.args[0] % call.args[1:] for call in log.call_args_list]
    return payload.get("response", payload.get("message", payload))["id"], increments, log_messages


def get_inactive_reasons(server, variables, **changes):
    arguments = argparse.Namespace(**{**vars(server.app.state.args), **changes})
    if "reasoning_parser" in changes:
        arguments.structured_outputs_config = type(arguments.structured_outputs_config)()
    with mock.patch.dict(os.environ, variables):
        return reporting.find_inactive_reasons(arguments, server.config)


def get_cache_kernels_reason(server, architecture, cuda, fuses_rope, compilation_fields):
    """Return why cache-kernels is inactive for a variant of the server's real `VllmConfig`."""
    from patches.cache_kernels.cache_ops import activity

    config = copy.copy(server.config)
    config.compilation_config = compilation = copy.copy(config.compilation_config)
    compilation.pass_config = copy.copy(compilation.pass_config)
    vars(compilation).update({"mode": 3, "backend": "inductor", **compilation_fields})
    if hasattr(compilation.pass_config, "fuse_rope_kvcache_cat_mla"):
        compilation.pass_config.fuse_rope_kvcache_cat_mla = fuses_rope
    with (
        mock.patch.multiple(type(config.model_config), use_mla=True, architectures=[architecture]),
        mock.patch("torch.version.cuda", cuda),
    ):
        return activity.inactive(None, config).get("cache-kernels", "")
