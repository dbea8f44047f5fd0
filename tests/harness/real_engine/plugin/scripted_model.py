"""A fake model that follows a script as far as the grammar's mask allows.

It generates the script's next token. If that token is masked, it skips to the first later token
that is allowed. If there is none, it ends the response as soon as possible. Its draft tokens ignore
the grammar.
"""

import json
import os
import random
import re
from pathlib import Path
from typing import NamedTuple

import numpy
from scripted_answers import answer_question

from patches.kimi.checks.harness import k3_builders
from patches.kimi.checks.harness.builders import EOS, expand_markers

_WRONG_DRAFTS = (EOS, "</think>", "<think>", "[S]", "[C]", "[/C]", "}", '"', "x")
_CLOSING_TOKENS = ("}", "]", '"', "[/C]", "[/S]", "[A]", "[C]", ":", "0", ",", "{")
_REASONING, _CONTENT = "Let me think.</think>", "Hello."


class Script(NamedTuple):
    texts: list[str]
    """One text per choice. A NUL forces a token boundary, so a marker can be written as text."""
    draft_error_rate: float = 0
    """The fraction of draft tokens that are wrong."""
    random_token_rate: float = 0
    """After the text, the probability of a random allowed token instead of a closing token."""
    seed: int = 0
    delay: float = 0
    """The duration of each step in seconds."""


class Faults(NamedTuple):
    """The faults of the responses to prompts that name no script."""

    max_correct_prompt_size: float = float("inf")
    """The number of prompt tokens above which questions are answered with nonsense."""
    draft_error_rate: float = 0


class Model:
    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.eos, self.think, self.think_end = map(self._get_token_id, (EOS, "<think>", "</think>"))
        self.reasoning_ends = {self.think_end, self._get_token_id("[S]"), self._get_token_id("[C]")}
        self.quote, *self.brackets = map(self._get_token_id, '"]}')
        self.wrong_draft_ids = [*map(self._get_token_id, _WRONG_DRAFTS)]
        self.closing_ids = [
            self.eos,
            tokenizer.eos_token_id,
            *map(self._get_token_id, _CLOSING_TOKENS),
        ]

    def encode(self, text):
        encode = self._tokenizer.encode
        return [i for part in text.split("\0") for i in encode(part)]

    def load_script(self, prompt):
        """Return the last script that `prompt` names, or else the default script."""
        prompt_text = "".join(self._tokenizer.convert_ids_to_tokens(list(prompt)))
        if names := re.findall(r"script-([0-9a-f]{12})", prompt_text):
            path = Path(os.environ["SCRIPTED_STATE"], "scripts", names[-1])
            return Script(**json.loads(path.read_text()))
        path = Path(os.environ["SCRIPTED_STATE"], "faults.json")
        faults = Faults(**json.loads(path.read_text())) if path.exists() else Faults()
        text = self._tokenizer.decode(list(prompt))
        is_correct = len(prompt) <= faults.max_correct_prompt_size
        answer = answer_question(text) if is_correct else "No script."
        return Script([self._format_output(text, answer)], faults.draft_error_rate)

    def _format_output(self, prompt_text, answer):
        if isinstance(answer, tuple):
            answer = expand_markers(
                f"[S][C]functions.{answer[0]}:0[A]{json.dumps(answer[1])}[/C][/S]"
            )
        return _REASONING * prompt_text.endswith("<think>") + (answer or _CONTENT)

    def get_allowed_ids(self, mask):
        """Return the allowed token ids. An empty mask stops the engine, so tests cannot miss it."""
        bits = numpy.unpackbits(mask.view("uint8"), bitorder="little")
        tokens = numpy.flatnonzero(bits[: len(self._tokenizer)])
        assert len(tokens), "the grammar allows no token"
        return tokens

    def _get_token_id(self, text):
        (token,) = self.encode(expand_markers(text))
        return token


class K3Model(Model):
    """The K3 variant. K3's tags have several tokens, so it does not track the reasoning state."""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.eos, opening, closing, separator = map(self._get_token_id, k3_builders.CONTROL_TOKENS)
        self.think = self.think_end = None
        self.quote, *self.brackets = map(self._get_token_id, '"]}')
        self.wrong_draft_ids = [
            self.eos,
            opening,
            closing,
            separator,
            *map(self._get_token_id, '}"x'),
        ]
        closing_texts = ("}", "]", '"', "call")
        self.closing_ids = [
            self.eos,
            separator,
            closing,
            opening,
            *map(self._get_token_id, closing_texts),
        ]

    def _format_output(self, prompt_text, answer):
        is_thinking = prompt_text.endswith(k3_builders.format_open_tag("think"))
        reasoning = "Let me think." if is_thinking else None
        if isinstance(answer, tuple):
            call = k3_builders.format_call(answer[0], **answer[1])
            return k3_builders.format_turn(reasoning, "", call)
        return k3_builders.format_turn(reasoning, answer or _CONTENT)


def create_model(tokenizer):
    return (K3Model if k3_builders.EOS in tokenizer.get_vocab() else Model)(tokenizer)


class ScriptedSequence:
    """The position of one choice in its script."""

    def __init__(self, model, request_id, prompt):
        self._model = model
        self.script = script = model.load_script(prompt)
        choice = int(request_id.partition("_")[0]) if len(script.texts) > 1 else 0
        self._script_ids = model.encode(script.texts[choice]) + (
            [] if script.random_token_rate else [model.eos]
        )
        self._starts_reasoning = prompt[-1] == model.think
        self._sampler, self._drafter = random.Random(script.seed), random.Random(~script.seed)
        # The script position before each output token, and after the last one.
        self._positions = [0]
        self.prompt_size = len(prompt)
        self.output, self.drafts = [], []

    def truncate_output(self, size):
        del self.output[size:], self._positions[size + 1 :]

    def sample_token(self, mask):
        def is_allowed(token):
            return mask is None or int(mask[token >> 5]) >> (token & 31) & 1

        script_ids, position = self._script_ids, self._positions[-1]
        match_index = next(
            (i for i in range(position, len(script_ids)) if is_allowed(script_ids[i])), None
        )
        self.output.append(
            self._sample_after_script(mask, is_allowed)
            if match_index is None
            else script_ids[match_index]
        )
        self._positions.append(position if match_index is None else match_index + 1)
        return self.output[-1]

    def propose_drafts(self, count):
        position, model, rng = self._positions[-1], self._model, self._drafter
        script_ids = (self._script_ids[position : position + count] + [model.eos] * count)[:count]
        draft_error_rate = self.script.draft_error_rate
        self.drafts = [
            rng.choice(model.wrong_draft_ids) if rng.random() < draft_error_rate else token_id
            for token_id in script_ids
        ]

    def _sample_after_script(self, mask, is_allowed):
        model = self._model
        if mask is not None and self._sampler.random() < self.script.random_token_rate:
            return int(self._sampler.choice(model.get_allowed_ids(mask)))
        is_reasoning = self._starts_reasoning and model.reasoning_ends.isdisjoint(self.output)
        closing_ids = model.closing_ids
        if is_reasoning:
            closing_ids = [model.eos, model.think_end]
        elif all(map(is_allowed, model.brackets)):  # both brackets are allowed only inside a string
            closing_ids = [model.eos, model.quote, *closing_ids]
        for token in closing_ids:
            if is_allowed(token):
                return token
        return int(self._sampler.choice(model.get_allowed_ids(mask)))
