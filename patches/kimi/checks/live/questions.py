"""Random questions that any healthy Kimi answers correctly."""

import json
import random
import re
from typing import NamedTuple

from ..harness.builders import Json, build_tool

# A longer response could contain the expected text by chance, or by repeating the prompt.
_MAX_ANSWER_LENGTH = 400
_CITIES = ("Lisbon", "Nairobi", "Osaka", "Toronto", "Vienna", "Santiago", "Hanoi", "Dublin")
_GOODS = ("lamps", "chairs", "kettles", "blankets", "ladders", "mirrors", "ropes", "candles")
_PROMPTS_BY_TOOL = {
    "get_forecast": "What is the weather forecast for {}?",
    "get_local_time": "What is the local time in {}?",
    "list_hotels": "Which hotels have free rooms in {}?",
}
TOOL_NAMES = tuple(_PROMPTS_BY_TOOL)
TOOLS = [build_tool(name, city={"type": "string"}) for name in TOOL_NAMES]


class Question(NamedTuple):
    kind: str
    prompt: str
    expected: str
    """The text that the content must contain, or the arguments if `tool_name` is set."""
    tool_name: str = ""

    def is_expected_text_in(self, text: str) -> bool:
        pattern = rf"(?<![0-9a-z]){re.escape(self.expected)}(?![0-9a-z])"
        return re.search(pattern, text, re.IGNORECASE) is not None

    def is_answered_by(self, content: str, calls: list[Json]) -> bool:
        if self.tool_name:
            return any(
                call["name"] == self.tool_name and self.is_expected_text_in(call["arguments"])
                for call in calls
            )
        return len(content) <= _MAX_ANSWER_LENGTH and self.is_expected_text_in(content)

    def format_expected(self) -> str:
        text = json.dumps(self.expected)
        return f"{self.tool_name}({text})" if self.tool_name else text


def build_short_questions(rng: random.Random, tool_name: str) -> list[Question]:
    """Return an addition, a string to copy, and a question that needs the tool `tool_name`."""
    first, second = rng.randint(11, 89), rng.randint(11, 89)
    text = "".join(rng.choices("abcdefghjkmnpqrstuvwxyz23456789", k=12))
    city = rng.choice(_CITIES)
    addition = f"What is {first} + {second}? Reply with only the number, in digits."
    tool_prompt = f"{_PROMPTS_BY_TOOL[tool_name].format(city)} Call the tool that fits."
    return [
        Question("arithmetic", addition, str(first + second)),
        Question("copying", f"Reply with only this string, unchanged: {text}", text),
        Question("tool choice", tool_prompt, city, tool_name),
    ]


class Inventory:
    """A document with one fact in each line. It is random, so no prefix cache contains it."""

    def __init__(self, rng: random.Random, line_count: int) -> None:
        self._crates = rng.sample(range(1000, 10_000), line_count)
        self._labels = [f"{rng.choice('BCDFGHKM')}{rng.randint(100, 999)}" for _ in self._crates]
        self.text = "\n".join(
            f"Crate {crate} has the label {label}. It holds {rng.choice(_GOODS)}, and is waiting "
            f"in the warehouse in {rng.choice(_CITIES)}."
            for crate, label in zip(self._crates, self._labels, strict=True)
        )

    def build_question(self, kind: str, depth: float) -> Question:
        """Return a question about the line at `depth`, which is at least 0 and less than 1."""
        index = int(depth * len(self._crates))
        question = f"Which label does crate {self._crates[index]} have? Reply with only the label."
        return Question(kind, f"{self.text}\n\n{question}", self._labels[index])
