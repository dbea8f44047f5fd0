"""Generate random requests for each API.

`rng` determines the structure of a request, and `generate_text()` supplies each text, so the same
structure can be tested with different texts.
"""

import json


def make_text_part(text, part_type="text"):
    return {"type": part_type, "text": text}


def make_schema(generate_text):
    return {
        "type": "object",
        "properties": {generate_text(): {"type": "string", "description": generate_text()}},
    }


def make_content(rng, generate_text, part_type="text"):
    return (
        generate_text()
        if rng.random() < 0.5
        else [make_text_part(generate_text(), part_type) for _ in range(rng.randint(1, 3))]
    )


def build_chat_request(rng, generate_text):
    def make_tool_turn():
        function = {
            "name": "f",
            "arguments": json.dumps({generate_text(): [generate_text()]}, ensure_ascii=False),
        }
        return [
            {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]},
            {"role": "tool", "tool_call_id": "c", "content": make_content(rng, generate_text)},
        ]

    factories = [
        make_tool_turn,
        lambda: [
            {
                "role": rng.choice(["user", "system", "developer"]),
                "content": make_content(rng, generate_text),
            }
        ],
        lambda: [{"role": "user", "name": generate_text(), "content": generate_text()}],
        lambda: [{"role": "assistant", "content": make_content(rng, generate_text)}],
        lambda: [
            {"role": "assistant", rng.choice(["reasoning", "reasoning_content"]): generate_text()}
        ],
        lambda: [{"role": "assistant", "content": generate_text(), "refusal": generate_text()}],
        lambda: [{"role": "tool", "tool_call_id": generate_text(), "content": generate_text()}],
    ]
    function = {
        "name": "f",
        "description": generate_text(),
        "parameters": make_schema(generate_text),
    }
    tools = [{"type": "function", "function": function}]
    return {"messages": build_history(rng, generate_text, factories), "tools": tools}


def build_responses_request(rng, generate_text):
    def make_tool_turn():
        arguments = json.dumps({generate_text(): generate_text()}, ensure_ascii=False)
        return [
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": arguments},
            {
                "type": "function_call_output",
                "call_id": "c",
                "output": make_content(rng, generate_text),
            },
        ]

    factories = [
        make_tool_turn,
        lambda: [
            {
                "role": rng.choice(["user", "system"]),
                "content": make_content(rng, generate_text, "input_text"),
            }
        ],
        lambda: [{"role": "assistant", "content": make_content(rng, generate_text, "output_text")}],
        lambda: [
            {"role": "assistant", "content": [{"type": "refusal", "refusal": generate_text()}]}
        ],
        lambda: [
            {
                "type": "reasoning",
                rng.choice(["content", "summary"]): [make_text_part(generate_text())],
            }
        ],
        lambda: [
            {
                "type": "file_search_call",
                "queries": [generate_text()],
                "results": [{"text": generate_text()}],
            }
        ],
        lambda: [
            {"type": "agent_message", "content": [make_text_part(generate_text(), "input_text")]}
        ],
    ]
    tools = [
        {
            "type": "function",
            "name": "f",
            "description": generate_text(),
            "parameters": make_schema(generate_text),
        }
    ]
    return {
        "instructions": generate_text(),
        "input": build_history(rng, generate_text, factories),
        "tools": tools,
    }


def build_messages_request(rng, generate_text):
    user_factories = [
        lambda: make_text_part(generate_text()),
        lambda: {
            "type": "document",
            "title": generate_text(),
            "source": {"type": "text", "data": generate_text()},
        },
        lambda: {
            "type": "search_result",
            "source": generate_text(),
            "content": [make_text_part(generate_text())],
        },
    ]
    assistant_factories = [
        lambda: make_text_part(generate_text()),
        lambda: {"type": "thinking", "thinking": generate_text()},
    ]

    def make_blocks(factories):
        return [factory() for factory in rng.choices(factories, k=rng.randint(1, 3))]

    def make_tool_use(part_type):
        return {
            "type": part_type,
            "id": "c",
            "name": "f",
            "input": {generate_text(): generate_text()},
        }

    def make_tool_result(part_type):
        return {"type": part_type, "tool_use_id": "c", "content": make_blocks(user_factories)}

    factories = [
        lambda: [
            {
                "role": "assistant",
                "content": [*make_blocks(assistant_factories), make_tool_use("tool_use")],
            },
            {
                "role": "user",
                "content": [make_tool_result("tool_result"), *make_blocks(user_factories)],
            },
        ],
        lambda: [
            {
                "role": "assistant",
                "content": [make_tool_use("server_tool_use"), make_tool_result("x_tool_result")],
            }
        ],
        lambda: [{"role": rng.choice(["user", "system"]), "content": make_blocks(user_factories)}],
        lambda: [{"role": "assistant", "content": make_blocks(assistant_factories)}],
    ]
    tools = [
        {"name": "f", "description": generate_text(), "input_schema": make_schema(generate_text)}
    ]
    body = {
        "system": make_content(rng, generate_text),
        "messages": build_history(rng, generate_text, factories),
        "tools": tools,
    }
    return {**body, "max_tokens": 99}


def build_history(rng, generate_text, factories):
    messages = [
        message for factory in rng.choices(factories, k=rng.randint(1, 6)) for message in factory()
    ]
    return [*messages, {"role": "user", "content": generate_text()}]


REQUEST_BUILDERS = {
    "chat": build_chat_request,
    "responses": build_responses_request,
    "messages": build_messages_request,
}
