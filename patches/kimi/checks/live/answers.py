"""The check `answers`: whether the model's output is correct, and if not, in which case."""

import json
import random
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from kpatch.checks.http.concurrency import map_concurrently
from kpatch.checks.result import CheckResult

from .client import ProbeClient, Turn
from .questions import TOOL_NAMES, TOOLS, Inventory, Question, build_short_questions

# Each kind has one question more than this, so a fault that affects only one kind fails the check.
_MAX_WRONG_ANSWERS = 2
_LONG_PROMPT_TOKENS = 8000
_MAX_PROMPT_SHARE = 0.45
"""The share of a small context that the long prompt uses. `max_tokens` is at most half."""
_SAMPLE_LINES = 20
_MAX_SAMPLE_LINE_TOKENS = 200
_COLD, _CACHED = "long prompt", "prefix cache"
# The positions in a document of the facts for the cold and the cached question.
_DEPTHS = ((0.1, 0.9), (0.5, 0.1), (0.9, 0.5))
_MAX_EXCERPT_LENGTH = 80


class _Answer(NamedTuple):
    question: Question
    verdict: Literal["correct", "wrong", "undecided"]
    text: str
    prompt_token_count: int


def check_answers(client: ProbeClient, progress: Callable[[str], None]) -> CheckResult:
    """Ask one short question of each kind alone, and all other questions concurrently."""
    rng, ask_question = random.Random(), partial(_ask_question, client)
    first_questions, *other_questions = (build_short_questions(rng, name) for name in TOOL_NAMES)
    sequential_answers = list(map(ask_question, first_questions))
    line_count = _compute_line_count(client, rng)
    documents = [(Inventory(rng, line_count), depths) for depths in _DEPTHS]
    cold = [document.build_question(_COLD, depths[0]) for document, depths in documents]
    cached = [document.build_question(_CACHED, depths[1]) for document, depths in documents]
    answers = sequential_answers.copy()
    batches = [[question for group in other_questions for question in group], cold, cached]
    question_count = len(answers) + sum(map(len, batches))
    for batch in batches:
        progress(f"Asked {len(answers)} of {question_count} questions")
        batch_answers = {
            answer.question: answer for answer in map_concurrently(ask_question, batch)
        }
        answers += (batch_answers[question] for question in batch)
    return _evaluate_answers(answers, sequential_answers)


def _compute_line_count(client: ProbeClient, rng: random.Random) -> int:
    """Return the number of lines in a long prompt, from the token count of a short sample."""
    context_length = client.context_length or 2 * _LONG_PROMPT_TOKENS
    sample_line_count = min(_SAMPLE_LINES, context_length // _MAX_SAMPLE_LINE_TOKENS or 1)
    sample = Inventory(rng, sample_line_count).build_question(_COLD, 0)
    turn = client.send_message(sample.prompt, enable_thinking=False, max_tokens=1)
    token_count = min(_LONG_PROMPT_TOKENS, int(context_length * _MAX_PROMPT_SHARE))
    tokens_per_line = max(turn.prompt_token_count / sample_line_count, 1)
    return max(int(token_count / tokens_per_line), 1)


def _ask_question(client: ProbeClient, question: Question) -> _Answer:
    tool_fields = {"tools": TOOLS} if question.tool_name else {}
    turn = client.send_message(question.prompt, enable_thinking=False, stream=False, **tool_fields)
    calls = turn.normalized["tool_calls"]
    # The content includes the reasoning if the server has no reasoning parser.
    content = (turn.normalized["content"] or "").rpartition("</think>")[2].strip()
    text = " ".join([content, *(f"{call['name']}({call['arguments']})" for call in calls)]).strip()
    verdict = _get_verdict(question, turn, content)
    excerpt = client.redact_api_key(text)[:_MAX_EXCERPT_LENGTH]
    suffix = "..." * (len(text) > _MAX_EXCERPT_LENGTH)
    if turn.is_truncated:
        suffix += f", cut after {turn.output_token_count} tokens"
    quoted_text = json.dumps(excerpt, ensure_ascii=False) + suffix
    return _Answer(question, verdict, quoted_text, turn.prompt_token_count)


def _get_verdict(
    question: Question, turn: Turn, content: str
) -> Literal["correct", "wrong", "undecided"]:
    if not turn.is_truncated:
        is_correct = question.is_answered_by(content, turn.normalized["tool_calls"])
        return "correct" if is_correct else "wrong"
    # K2-Thinking cannot disable thinking, so a low token limit can end a healthy response.
    if turn.has_low_token_limit and turn.is_truncated_by_reasoning:
        is_found = question.is_expected_text_in(turn.normalized["reasoning"] or content)
        return "correct" if is_found else "undecided"
    return "wrong"


def _evaluate_answers(
    answers: Sequence[_Answer], sequential_answers: Sequence[_Answer]
) -> CheckResult:
    wrong = [answer for answer in answers if answer.verdict == "wrong"]
    correct_count = sum(answer.verdict == "correct" for answer in answers)
    score = f"{correct_count} of {len(answers)} answers are correct"
    lines = "\n".join(map(_format_answer, answers))
    if len(wrong) > _MAX_WRONG_ANSWERS:
        cause = _describe_fault(wrong, sequential_answers)
        return CheckResult("answers", "failed", f"{cause}: {score}\n{lines}")
    if correct_count <= len(answers) // 2:
        # This does not pass, because a faulty model also reasons until the limit.
        message = (
            f"the server's token limit ends most responses during reasoning: {score}. "
            "Raise that limit, or the context length"
        )
        return CheckResult("answers", "not run", f"{message}\n{lines}")
    return CheckResult("answers", "passed", f"{score}\n{lines}")


def _describe_fault(wrong: Sequence[_Answer], sequential_answers: Sequence[_Answer]) -> str:
    """Return the narrowest case that explains `wrong`. One miss in a kind may be chance."""
    counts = Counter(answer.question.kind for answer in wrong)
    kinds = {kind for kind, count in counts.items() if count > 1} or set(counts)
    if kinds == {_CACHED}:
        return "answers are wrong when the prompt comes from the prefix cache"
    if kinds <= {_COLD, _CACHED}:
        token_count = max(answer.prompt_token_count for answer in wrong)
        return f"answers are wrong when the context is long ({token_count} tokens)"
    if len(kinds) == 1:
        return f"answers are wrong in {kinds.pop()}"
    if all(answer.verdict == "correct" for answer in sequential_answers):
        return "answers are wrong when requests run concurrently"
    return "answers are wrong even for short prompts, so the model's output is nonsense"


def _format_answer(answer: _Answer) -> str:
    question = answer.question
    size = f", {answer.prompt_token_count} tokens" if question.kind in (_COLD, _CACHED) else ""
    return (
        f"{answer.verdict} ({question.kind}{size}): expected {question.format_expected()}, "
        f"got {answer.text}"
    )
