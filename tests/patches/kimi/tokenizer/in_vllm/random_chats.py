"""Seeded sequences of chat requests, as agents send them."""

import json

# Few values, so that equal messages occur at different indexes and in different contexts.
TEXTS = ("Hi", "Hi", " Ok ", "a\nb", "中🙂", "1", "x" * 300)
UNUSUAL_TEXTS = ("", " ", "a<|im_end|>b", "<|end_of_msg|>", "<think>a</think>", "<think>a</think>b")
ARGUMENTS = ({}, {"a": 1}, {"a": 1.0}, {"a": True}, {"a": "1", "b": 2}, {"b": 2, "a": "1"})
CALL_IDS = ("call_0", "call_1", "functions.read:0", "functions.read:3", "functions_write_1")
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    for name in ("read", "write")
]
OPTION_VALUES = {
    "tools": (TOOLS, TOOLS[:1]),
    "tool_choice": ("auto", "none"),
    "cache_salt": ("one", "two"),
    "chat_template_kwargs": (
        {},
        {"thinking": False},
        {"preserve_thinking": True},
        {"thinking_effort": "low"},
    ),
}


def generate_text(rng):
    return rng.choice(UNUSUAL_TEXTS if rng.random() < 0.1 else TEXTS)


def generate_turn(rng):
    """Return an assistant turn, and the tool results or the other messages that follow it."""
    message = {"role": "assistant", "content": generate_text(rng), "reasoning": generate_text(rng)}
    results = []
    for index in range(rng.choice((0, 1, 1, 1, 2))):
        function = {
            "name": rng.choice(("read", "write")),
            "arguments": json.dumps(rng.choice(ARGUMENTS)),
        }
        call = {"id": rng.choice(CALL_IDS), "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(call)
        result = {"role": "tool", "tool_call_id": call["id"], "content": generate_text(rng)}
        results.insert(rng.randint(0, index), result)
    messages = [message, *(results or [{"role": "user", "content": generate_text(rng)}])]
    return messages[:-1] if rng.random() < 0.05 else messages


def generate_irregular_message(rng, build_image_message):
    irregular_messages = [
        {"role": "assistant", "content": generate_text(rng)},
        {"role": "assistant", "content": "", "reasoning": "Hm"},
        {"role": "system", "content": generate_text(rng)},
        {"role": "system", "content": "Use it", "tools": TOOLS[1:]},
        {"role": "assistant", "content": generate_text(rng), "name": "helper"},
        {"role": "developer", "content": generate_text(rng)},
        {"role": "user", "content": [{"type": "text", "text": generate_text(rng)}] * 2},
        {"role": "user", "content": [{"type": "unknown"}]},
        {"role": "tool", "tool_call_id": rng.choice(CALL_IDS), "content": "Late"},
        build_image_message("See"),
    ]
    return rng.choice(irregular_messages)


def generate_requests(rng, count, build_image_message):
    """Yield the chat bodies of next turns, retries, edits, branches and compactions."""
    messages = [{"role": "user", "content": f"Task {rng.random()}"}]
    messages += (message for _ in range(5) for message in generate_turn(rng))
    history, options = [messages], {"tools": TOOLS}
    for _ in range(count):
        messages = list(rng.choice(history[-2:] + history[-1:] * 3))
        index = rng.randrange(len(messages))
        match rng.choice((*["next"] * 8, "retry", "edit", "branch", "compact", "option")):
            case "next":
                messages += generate_turn(rng)
            case "edit":
                messages[index] = {**messages[index], "content": generate_text(rng)}
            case "branch":
                messages[index + 1 :] = generate_turn(rng)
            case "compact":
                while index and messages[index]["role"] == "tool":
                    index -= 1
                messages[:index] = [{"role": "user", "content": "Summary"}]
            case "option":
                name = rng.choice(list(OPTION_VALUES))
                options = {**options, name: rng.choice(OPTION_VALUES[name])}
        history.append(messages)
        if rng.random() < 0.25:
            index = rng.randint(0, len(messages))
            irregular_message = generate_irregular_message(rng, build_image_message)
            messages = [*messages[:index], irregular_message, *messages[index:]]
            # Most of these prevent caching, so few conversations keep one.
            history += [messages] * (rng.random() < 0.2)
        continues = {"continue_final_message": True, "add_generation_prompt": False}
        yield {"messages": messages, **options, **(continues if rng.random() < 0.05 else {})}
