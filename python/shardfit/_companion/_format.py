"""How a template frames an answer, found by rendering small conversations. Nothing here reads a template's source."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ._sandbox import Refusal, Span, Template, to_json

Message = dict[str, Any]

# Words that no template has, and that none of its filters change.
MARK = "Zq9mark"
_QUESTION = {"role": "user", "content": "Zq9question"}
_SYSTEM = {"role": "system", "content": "D"}
_ANSWER = {"role": "assistant", "content": MARK}
_FOLLOWING = "Zq9following"
_THOUGHT = "Zq9thought"
_FUNCTION = "zq9function"
_PARAMETERS = {"type": "object", "properties": {"at": {"type": "string", "description": "A"}}, "required": ["at"]}
_TOOLS = [{"type": "function", "function": {"name": _FUNCTION, "description": "B", "parameters": _PARAMETERS}}]
_CALL = {"type": "function", "function": {"name": _FUNCTION, "arguments": {"at": "C"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": _FOLLOWING}

OPEN, CLOSE = "<think>", "</think>"


def common_length(one: str, other: str) -> int:
    """Of the start that two texts share."""
    if other.startswith(one):
        return len(one)
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if other.startswith(one[low:middle], low) else (low, middle - 1)
    return low


def quotes_thought_tags(content: str) -> bool:
    """Whether an answer speaks of the tags. A thought starts the answer, although its prompt may have opened it."""
    before, closed, _ = content.lstrip().partition(CLOSE)
    return bool(closed) and not before.startswith(OPEN) and (OPEN in before or before.endswith("`"))


def split_thought(content: str) -> tuple[str, str]:
    """The thought that opens an answer's text, if any, and the rest."""
    thought, closed, rest = content.partition(CLOSE)
    if not closed or quotes_thought_tags(content):
        return "", content
    return thought.strip().removeprefix(OPEN).strip(), rest.lstrip()


def with_thought(thought: str, content: str) -> str:
    return f"{OPEN}\n{thought.strip()}\n{CLOSE}\n\n{content}"


@dataclass(frozen=True)
class Vocabulary:
    special: list[str]
    stops: list[str]  # Where the model's own settings end generation. The eos is first.


@dataclass(frozen=True)
class Ending:
    """What follows a conversation's last answer."""

    stop: str  # The token with which the model ends the answer.
    rest: str = ""  # What the template prints after that token.
    missing: str = ""  # If the template prints no such token: what to append, which ends with it.


@dataclass(frozen=True)
class CallStyle:
    """What a template needs beyond transformers' form of a call."""

    ids: bool = False  # And in a result, the id and the name of its call.
    null_content: bool = False
    arguments_as_text: bool = False

    def apply(self, messages: list[Message]) -> list[Message]:
        if not (self.ids or self.null_content or self.arguments_as_text):
            return messages
        numbers = itertools.count()
        unanswered: list[Message] = []
        adapted = [dict(message) for message in messages]
        for message in adapted:
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [self._adapt(call, numbers) for call in calls]
                unanswered = list(message["tool_calls"]) if self.ids else []
                if self.null_content and not message["content"]:
                    message["content"] = None
            elif message["role"] == "tool" and unanswered:
                call = unanswered.pop(0)
                if "tool_call_id" not in message:
                    message.update({"tool_call_id": call["id"], "name": call["function"]["name"], **message})
        return adapted

    def _adapt(self, call: Message, numbers: Iterator[int]) -> Message:
        if self.arguments_as_text:
            call = {**call, "function": {**call["function"], "arguments": to_json(call["function"]["arguments"])}}
        return {"id": f"call{next(numbers):05}", **call} if self.ids else call  # Mistral's have nine characters.


class Format:
    """A template with its variables, and what the small conversations showed. Raises Refusal if it shows no answer."""

    def __init__(self, template: Template, variables: dict[str, Any], vocabulary: Vocabulary, with_tools: bool) -> None:
        self._template = template
        self._variables = {"documents": None, "tools": _TOOLS if with_tools else None, **variables}
        self.vocabulary = vocabulary
        longest_first = sorted({*vocabulary.special, *vocabulary.stops}, key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, longest_first)))
        self._opening: list[Message] = []
        self.takes_system = bool(self._try(_SYSTEM, _QUESTION, _ANSWER))
        self.takes_developer = _FOLLOWING in self._try({"role": "developer", "content": _FOLLOWING}, _QUESTION, _ANSWER)
        needs_system = self.takes_system and not self._try(_QUESTION, _ANSWER)
        self._opening = [_SYSTEM, _QUESTION] if needs_system else [_QUESTION]
        self.sample = self._probe(_ANSWER)
        if MARK not in self.sample:
            raise Refusal("it leaves out the assistant's text")
        self._find_header()
        self._find_ending()
        self._find_calls()
        self._find_thoughts()

    def render(self, messages: list[Message], variables: dict[str, Any], asks: bool = False) -> tuple[str, list[Span]]:
        return self._template.render(
            {**self._variables, **variables, "messages": messages, "add_generation_prompt": asks}
        )

    def prompt(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """What the model is given when it is to answer."""
        return self.render(messages, variables, asks=True)[0] + self._missing_header

    def token_at(self, text: str, at: int) -> str:
        found = self._token.match(text, at)
        return found[0] if found else ""

    def _probe(self, *messages: Message, asks: bool = False, **variables: Any) -> str:
        return self.render([*self._opening, *messages], variables, asks)[0]

    def _try(self, *messages: Message, asks: bool = False, **variables: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self._probe(*messages, asks=asks, **variables)
        except Refusal:
            return ""

    def _find_header(self) -> None:
        prompt, unasked = self._probe(asks=True), self._probe()
        shared = common_length(prompt, self.sample)
        before_text = self.sample[shared : self.sample.rindex(MARK)]
        ignores_the_request = prompt == unasked and shared == len(prompt)
        self._missing_header = before_text.rstrip(" ") if ignores_the_request and before_text.strip() else ""
        # The header opens the answer's turn. Its end may be a start of the answer that only prompts have: "<think>".
        self.header = prompt[common_length(unasked, prompt) :] + self._missing_header
        self.prefill = prompt[shared:] if len(prompt) - shared <= len(self.header) else ""

    def _stop_in(self, text: str) -> re.Match[str] | None:
        """The first of the model's stop tokens, or else the last of the first special tokens that are adjacent."""
        tokens = list(self._token.finditer(text))
        if known := [token for token in tokens if token[0] in self.vocabulary.stops]:
            return known[0]
        for token, following in itertools.pairwise(tokens):
            if following.start() > token.end():
                return token
        return tokens[-1] if tokens else None

    def _opener(self, text: str) -> Ending | None:
        """Where no token ends an answer, the model stops by opening the next turn, if a token does that."""
        blank = len(text) - len(text.lstrip())
        token = self.token_at(text, blank)
        return Ending(token, missing=text[:blank] + token) if token else None

    def _find_ending(self) -> None:
        last = self.sample.rpartition(MARK)[2]
        longer = self._try(_ANSWER, {"role": "user", "content": _FOLLOWING}, asks=True)
        earlier = longer.rpartition(MARK)[2].partition(_FOLLOWING)[0]  # What follows an answer that is not the last.
        shared = common_length(last, earlier)
        eos = self.vocabulary.stops[0]
        if stop := self._stop_in(last[:shared]) or self._stop_in(last):
            self.ending = Ending(stop[0], rest=last[stop.end() :])
        else:
            self.ending = self._opener(earlier[shared:]) or Ending(eos, missing=eos)
        self.framing_tokens = sorted({self.ending.stop, *self._token.findall(earlier)} - {OPEN, CLOSE})

    def _find_calls(self) -> None:
        self.call_style = CallStyle()
        self.call_ending = self.ending
        for style in itertools.starmap(CallStyle, itertools.product((False, True), repeat=3)):
            calling, result = style.apply([_CALLING, _RESULT])
            alone, answered = self._try(calling, tools=_TOOLS), self._try(calling, result, tools=_TOOLS)
            if answered and _FUNCTION in alone.rpartition(_QUESTION["content"])[2]:
                self.call_style = style
                self.call_ending = self._ending_of_call(alone, answered) or self.ending
                return

    def _ending_of_call(self, alone: str, answered: str) -> Ending | None:
        if self.ending.missing:
            return self._opener(answered[common_length(alone, answered) :])
        tokens = list(self._token.finditer(alone))
        if not tokens or alone.endswith(self.ending.stop + self.ending.rest) or alone[tokens[-1].end() :].strip():
            return None
        last = tokens[-1]
        twice = self._try(*self.call_style.apply([{**_CALLING, "tool_calls": [_CALL, _CALL]}]), tools=_TOOLS)
        closes_each_call = twice.count(last[0]) > alone.count(last[0])
        return None if closes_each_call else Ending(last[0], rest=alone[last.end() :])

    def _find_thoughts(self) -> None:
        """Which variables let the model think, and whether a thought goes in a field of its message or in the text."""
        field = {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}
        switches: list[dict[str, Any]] = [{}, {"enable_thinking": True}, {"thinking": True}]
        left_open = [each for each in switches if not self._try(asks=True, **each).rstrip().endswith(CLOSE)]
        showing = [each for each in left_open if _THOUGHT in self._try({**_ANSWER, **field}, **each)]
        variables = self.thinking_variables = (showing or left_open or switches)[0]

        self.reads_thought_field = _THOUGHT in self._try({**_ANSWER, **field}, **variables)
        calling = self.call_style.apply([{**_CALLING, **field}])
        self.reads_thought_field_of_call = _THOUGHT in self._try(*calling, tools=_TOOLS, **variables)
        in_text = self._try({**_ANSWER, "content": with_thought(_THOUGHT, MARK)}, **variables)
        answer = in_text.rpartition(_QUESTION["content"])[2]
        self.drops_thought_in_text = _THOUGHT not in answer
        self.misreads_thought_in_text = self.drops_thought_in_text or answer.count(CLOSE) > 1
