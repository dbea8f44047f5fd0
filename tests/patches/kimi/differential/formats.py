"""Each format's output generator, and its oracle: docs/replies.md as regular expressions.

This module does not use the parser. Every word of an output is unique, so that it can be traced.
"""

import json
import re

from kpatch.patches.kimi.checks.harness.builders import MARKER_ABBREVIATIONS, expand_markers
from kpatch.patches.kimi.checks.harness.k3_builders import format_close_tag, format_open_tag

WORD = re.compile(r"w\d+x")
TOOL_NAMES = ("read", "write")


def find_words(patterns, text):
    """Return the words in group 1 of every match, also of overlapping ones."""
    matches = (re.findall(f"(?={pattern})", text, re.DOTALL) for pattern in patterns)
    return {word for groups in matches for group in groups for word in WORD.findall(group)}


class K2:
    reasoning_end = "</think>"
    markers = (*MARKER_ABBREVIATIONS.values(), "<think>", "</think>")
    # The patterns match an abbreviated output: one character for each marker, and I for an id.
    _SYMBOLS = tuple(zip(markers, "SZCAETU", strict=True))

    @staticmethod
    def build_atoms(get_words, names):
        """Return a well-formed output. Insertions go between its items."""
        atoms = [*get_words(), "</think>", *get_words()]
        for index, name in enumerate(names):
            atoms += ["[S]"] * (index == 0)
            atoms += ["[C]", f"functions.{name}:{index}", "[A]", '{"text": ', '"', *get_words()]
            atoms += ['"', "}", "[/C]"]
        return [expand_markers(atom) for atom in atoms + ["[/S]", *get_words()] * bool(names)]

    @classmethod
    def _abbreviate_output(cls, output):
        for marker, symbol in cls._SYMBOLS:
            output = output.replace(marker, symbol)
        return re.sub(r"functions\.\w+:\d", "I", output)

    @classmethod
    def get_droppable_words(cls, output, has_tools):
        patterns = [
            r"S([^SZCAETU]*)[SC\s]*I",  # filler before the first call of a section
            r"S[^Z]*I[^Z]*?[EZ]([^Z]*)[SZCE]",  # filler after a call, before another marker
        ]
        if not has_tools:  # calls are dropped
            patterns.append(r'I[\sTU]*A?((?:"[^"]*"?|[^EZ"])*)')
        return find_words(patterns, cls._abbreviate_output(output))

    @classmethod
    def is_complete(cls, output, call):
        """Return whether the model wrote the call's arguments to their end, or closed the call."""
        suffix = output.partition(call["id"].rpartition(":")[0])[2]
        return bool(re.search("[}EZ]", cls._abbreviate_output(suffix)))

    @staticmethod
    def get_generated_names(output):
        return re.findall(r"functions\.(\w+):", output)


class K3:
    reasoning_end = format_close_tag("think")
    _NAMES = ("think", "response", "tools", "call", "argument", "message")
    markers = (
        *map(format_open_tag, _NAMES),
        *map(format_close_tag, _NAMES),
        "<|open|>",
        "<|close|>",
        "<|sep|>",
    )

    @staticmethod
    def build_atoms(get_words, names):
        """Return a well-formed output. Insertions go between its items."""
        atoms = [
            *get_words(),
            format_close_tag("think"),
            format_open_tag("response"),
            *get_words(),
            format_close_tag("response"),
        ]
        for index, name in enumerate(names, 1):
            atoms += [format_open_tag("tools")] * (index == 1)
            atoms += [format_open_tag("call", tool=name, index=index)]
            atoms += [format_open_tag("argument", key="text", type="string"), *get_words()]
            atoms += [format_close_tag("argument"), format_close_tag("call")]
        return [*atoms, *[format_close_tag("tools")] * bool(names), format_close_tag("message")]

    @staticmethod
    def get_droppable_words(output, has_tools):
        call, value = r'<\|open\|>call tool="', r"<\|open\|>argument key"
        call_end = r"(?:<\|close\|>(?:call|tools)|<\|(?:open|close)\|>(?:response|message))"
        no_tag = r"(?:(?!<\|(?:open|close)\|>\w+[^<]*<\|sep\|>).)*"
        patterns = [
            rf"<\|open\|>tools<\|sep\|>({no_tag}){call}",  # filler before the first call
            # Any tag ends an open value. The remainder of that value is filler.
            rf"{value}[^<]*<\|sep\|>{no_tag}<\|(?:open|close)\|>(?!tools<)((?:(?!{call}).)*)",
            rf"{value}[^<]*<\|sep\|>{no_tag}<\|close\|>tools((?:(?!{call}).)*)",
            # A tag of the call's level or above ends the call.
            rf"{call}[^<]*<\|sep\|>{no_tag}{call_end}((?:(?!{call}).)*)",
        ]
        if not has_tools:  # calls are dropped
            patterns.append(rf"{call}(.*)")
        return find_words(patterns, output)

    @staticmethod
    def is_complete(output, call):
        """Return whether a later tag ends the call, and its arguments are a JSON object."""
        suffix = output.partition(f'tool="{call["name"]}"')[2]
        ends = r"<\|(open|close)\|>(response|tools|call|message)"
        return bool(re.search(ends, suffix)) and is_json_object(call["arguments"])

    @staticmethod
    def get_generated_names(output):
        return re.findall(r'tool="(\w+)"', output)


def is_json_object(arguments):
    try:
        return isinstance(arguments, dict) or isinstance(json.loads(arguments), dict)
    except ValueError:
        return False
