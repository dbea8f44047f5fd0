"""Start a server on loopback, and run clients against it.

This script runs in vLLM's interpreter, in a new network namespace. Each input line is the JSON
description of a client run, and each output line is its result.
"""

import asyncio
import fcntl
import json
import os
import socket
import struct
import sys

import bootstrap
import uvicorn

from patches.kimi.checks.harness.fake_engine import Output

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
TOKENS_PER_STEP = 4
TIMEOUT_SECONDS = 600


def listen_on_loopback():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], f"the clients could reach other machines through {interfaces}"
    listener = socket.socket()
    fcntl.ioctl(listener, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    return listener


async def run_client(core, url, command, directory, variables, jobs, scripts):
    """Run one client. `scripts` maps each job's prompt to the model's output for each turn."""
    prompts = {user_prompt: [] for user_prompt in scripts}

    def get_next_output(request):
        prompt = core.decode(request.prompt_token_ids)
        (user_prompt,) = (
            candidate for candidate in scripts if candidate in prompt or len(scripts) == 1
        )
        prompts[user_prompt].append(prompt)
        outputs = scripts[user_prompt]
        return Output(*outputs[min(len(prompts[user_prompt]), len(outputs)) - 1])

    core.set_script(get_next_output, TOKENS_PER_STEP)
    client = await asyncio.create_subprocess_exec(
        *(*command, url, json.dumps(jobs)),
        cwd=directory,
        env=variables,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        stdout, _ = await asyncio.wait_for(client.communicate(), TIMEOUT_SECONDS)
    finally:
        if client.returncode is None:
            client.kill()
    return {"status": client.returncode, "stdout": stdout.decode(), "prompts": prompts}


async def start_server(settings):
    """Start a server. Return its fake engine core, its URL, and the task that runs it."""
    listener = listen_on_loopback()
    served = await bootstrap.start_test_server(**settings)
    server = uvicorn.Server(uvicorn.Config(served.app, lifespan="off", log_level="warning"))
    url = "http://{}:{}".format(*listener.getsockname())
    return served.core, url, asyncio.create_task(server.serve([listener]))


async def main():
    result_stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout
    servers = {}
    while line := await asyncio.to_thread(sys.stdin.readline):
        description = json.loads(line)
        settings = description.pop("settings", {})
        if str(settings) not in servers:
            servers[str(settings)] = await start_server(settings)
        core, url, _ = servers[str(settings)]
        print(
            json.dumps(await run_client(core, url, **description)), file=result_stream, flush=True
        )


if __name__ == "__main__":
    asyncio.run(main())
