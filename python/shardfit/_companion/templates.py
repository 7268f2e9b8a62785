"""The service that runs a model's own chat templates. src/templates/own_template.h is its client.

A conversation comes as JSON texts, so that its numbers keep their spelling. A function returns {"fault": cause} for
one that is to be left out, and {"broken": cause} for a template that is not to be used at all.
"""

import functools
import json
import math
import resource
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

from . import limit_time
from ._answers import SECONDS, Conversation, Options, Unteachable
from ._format import Format, Vocabulary
from ._sandbox import Broken, Refusal, Template, number_as_spelled

Function = Callable[..., dict[str, Any]]

_MEMORY = 1 << 29  # Bytes, beyond what the process has when it starts.
_LONGEST_CAUSE = 200

_read_messages = json.JSONDecoder(parse_float=number_as_spelled).decode
_formats: dict[str, Format] = {}
_options: Options


def _within_limits(function: Function) -> Function:
    @functools.wraps(function)
    def serve(**arguments: Any) -> dict[str, Any]:
        try:
            return function(**arguments)
        except Broken as cause:
            return {"broken": str(cause)}
        except MemoryError:
            return {"broken": f"it needs more than {_MEMORY >> 20} MiB of memory"}
        finally:
            limit_time(0)

    return serve


def _limit_memory() -> None:
    most = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + _MEMORY
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY or most < soft:
        resource.setrlimit(resource.RLIMIT_AS, (most, hard))


def _cause(refusal: Refusal) -> str:
    return " ".join(str(refusal).split())[:_LONGEST_CAUSE].rstrip(".")


@_within_limits
def load(
    sources: dict[str, str], tokens: dict[str, str], vocabulary: dict[str, Any], options: dict[str, Any], now: int
) -> dict[str, Any]:
    """`sources` has "default", and may have "tool_use". `tokens` are variables such as eos_token.

    Returns the tokens that end answers, and a sample that differs where the same source would give other text.
    """
    global _options
    _options = Options(**options)
    _limit_memory()
    variables = {**tokens, **({} if _options.thinking else {"enable_thinking": False})}
    # Ranks that read the rows a second apart must get the same tokens, and a second run must find them in the cache.
    noon = datetime.fromtimestamp(now).replace(hour=12, minute=0, second=0)
    for name, source in sources.items():
        limit_time(SECONDS)
        template = Template(source, noon)
        try:
            _formats[name] = Format(template, variables, Vocabulary(**vocabulary), with_tools=name == "tool_use")
        except Refusal as refusal:
            raise Broken(f"it cannot render one question and its answer: {_cause(refusal)}") from refusal
    return {
        "stops": [ending.stop for form in _formats.values() for ending in (form.ending, form.call_ending)],
        "sample": "".join([jinja2.__version__, *(form.sample for form in _formats.values())]),
    }


def _on_conversation(function: Function) -> Function:
    @_within_limits
    @functools.wraps(function)
    def serve(messages: str, tools: str, variables: str, **more: Any) -> dict[str, Any]:
        values = {**json.loads(variables), "tools": json.loads(tools)}
        form = _formats["tool_use" if values["tools"] is not None and "tool_use" in _formats else "default"]
        try:
            return function(Conversation(form, _options, _read_messages(messages), values), **more)
        except Refusal as refusal:
            return {"fault": f"the model's chat template refuses it: {_cause(refusal)}"}
        except Unteachable as cause:
            return {"fault": str(cause)}

    return serve


@_on_conversation
def text(conversation: Conversation) -> dict[str, Any]:
    """The whole conversation, and the opening of an answer if one is due."""
    return {"text": conversation.text()}


@_on_conversation
def question(conversation: Conversation, answer: int) -> dict[str, Any]:
    """As rows(), with one row: the prompt for the message at `answer` as it is in use, and that message."""
    return {"rows": [conversation.question(answer)], "cut": False, "remarks": conversation.remarks}


@_on_conversation
def rows(
    conversation: Conversation, answers: list[int], all_but: list[int] | None, longest_prompt: int | None
) -> dict[str, Any]:
    """The rows that teach the messages at `answers`, each as texts of which every second one is learned.

    With `all_but`, the last row learns all that is not one of those messages. Answers that follow a prompt of more
    than `longest_prompt` characters may be passed over, which is a "cut".
    """
    found, cut = conversation.rows(answers, longest_prompt or math.inf)
    if all_but is not None:
        conversation.learn_prompts(found[-1], all_but)
    return {"rows": [row.pieces() for row in found], "cut": cut, "remarks": conversation.remarks}
