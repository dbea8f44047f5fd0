"""Shared code for the Python client programs. `jobs.mjs` is the equivalent for Node.js.

A program receives the server's URL and a JSON list of jobs, each with "api", "stream" and "prompt".
For each job, it prints the tool calls that were executed, and the answer or the error.
"""

import asyncio
import json
import sys
import traceback

SERVER_URL = sys.argv[1]
SYSTEM_PROMPT = "Be brief."
CONTINUE_PROMPT = "Go on."
executed = []


# The clients use this function's name and docstring as the tool's name and description.
def weather(city: str) -> str:
    """The weather in a city."""
    executed.append(city)
    return f"3 C in {city}"


def run_jobs(run_conversation):
    async def collect_results():
        results = []
        for job in json.loads(sys.argv[2]):
            executed.clear()
            try:
                result = {"answer": await run_conversation(**job)}
            except Exception:
                result = {"error": traceback.format_exc(limit=-6)}
            results.append({**result, "executed": list(executed)})
        return results

    print("\n" + json.dumps(asyncio.run(collect_results())))
