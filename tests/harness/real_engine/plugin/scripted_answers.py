"""Answer the questions of `verify --url` from the text of a prompt, as a healthy model would."""

import re

_TOOLS_BY_PHRASE = {
    "weather forecast for": "get_forecast",
    "local time in": "get_local_time",
    "free rooms in": "list_hotels",
}


def answer_question(prompt):
    """Return the content, a (tool name, arguments) pair, or None if `prompt` has no question."""
    if match := re.search(r"What is (\d+) \+ (\d+)\?", prompt):
        return str(int(match[1]) + int(match[2]))
    if match := re.search(r"this string, unchanged: (\w+)", prompt):
        return match[1]
    if match := re.search(r"Which label does crate (\d+) have", prompt):
        return re.search(rf"Crate {match[1]} has the label (\w+)", prompt)[1]
    if match := re.search(rf"({'|'.join(_TOOLS_BY_PHRASE)}) (\w+)\?", prompt):
        return _TOOLS_BY_PHRASE[match[1]], {"city": match[2]}
    if "weather in Oslo, in celsius?" in prompt:
        return "get_weather", {"city": "Oslo", "unit": "celsius"}
    return None
