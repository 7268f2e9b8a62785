"""From a conversation to the rows that teach its answers.

Each answer is rendered as the last message of its conversation, and so after the history that the model sees when it
is to give that answer. Where a longer rendering starts with that very text, the two share a row. With most templates
one row is left. One that rewrites earlier turns, as Qwen3's does when it drops their thoughts, leaves several.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from . import limit_time
from ._format import CLOSE, MARK, OPEN, Format, Message, common_length, quotes_thought_tags, split_thought, with_thought
from ._sandbox import Refusal, Span

SECONDS = 3  # Of processor time, for the few renderings of one answer.

_EMPTY_THOUGHT = re.compile(rf"\s*(?:{OPEN})?\s*{CLOSE}\s*")


class Unteachable(Exception):
    """The row is left out. The message is worded to follow "because"."""


@dataclass(frozen=True)
class Options:
    """The job's settings."""

    system: str | None  # For conversations that have none.
    thinking: bool
    learns_empty_thoughts: bool  # Those that the row has.
    learns_added_thoughts: bool  # The empty ones that the template adds.


@dataclass
class Row:
    text: str
    generated: list[Span]  # The template's generation blocks.
    learned: list[Span] = field(default_factory=list)

    def pieces(self) -> list[str]:
        """The text, cut so that every second piece is learned. The first and the last are not, and may be empty."""
        borders = [0]
        for begin, end in sorted(self.learned):
            if len(borders) > 1 and begin <= borders[-1]:
                borders[-1] = max(end, borders[-1])
            elif begin < end:
                borders += [begin, end]
        return [self.text[begin:end] for begin, end in zip(borders, [*borders[1:], None], strict=True)]


@dataclass
class Answer:
    """In the rendering that ends with it."""

    row: Row
    prompt: str
    spans: list[Span]  # What is learned. The last one includes the stop token.
    stop: Span


class Conversation:
    """Its methods raise Refusal and Unteachable."""

    def __init__(self, form: Format, options: Options, messages: list[Message], variables: dict[str, Any]) -> None:
        self._form = form
        self._options = options
        self._variables = variables
        self.remarks: list[str] = []  # Worded to follow "in 3 rows".
        self._thoughts: dict[int, str] = {}  # By the place of the message.
        count = len(messages)
        for message in messages:
            if message["role"] == "developer" and not form.takes_developer:
                message["role"] = "system"
        if options.system is not None and messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": options.system})
        if not form.takes_system and [message["role"] for message in messages[:2]] == ["system", "user"]:
            system = messages.pop(0)["content"]  # Gemma 2 has no such role. Gemma 3 does this itself.
            messages[0]["content"] = "\n\n".join(filter(None, (system, messages[0]["content"])))
        self._added = len(messages) - count  # To the caller's places.
        for at, message in enumerate(messages):
            if "reasoning_content" in message or CLOSE in message["content"]:
                self._place_thought(at, message)
        self._messages = form.call_style.apply(messages)

    def text(self) -> str:
        """The whole conversation, and the opening of an answer if one is due."""
        limit_time(SECONDS)
        if self._messages[-1]["role"] == "assistant":
            return self._form.render(self._messages, self._variables)[0]
        return self._form.prompt(self._messages, self._variables)

    def question(self, place: int) -> list[str]:
        """As pieces(): the prompt for an answer as it is in use, and that answer."""
        answer = self._locate(place + self._added)
        return [answer.prompt, answer.row.text[answer.spans[0][0] : answer.stop[1]], ""]

    def rows(self, places: list[int], longest_prompt: float) -> tuple[list[Row], bool]:
        """For the answers at `places`, in order. Says whether any were passed over for the length of their prompts."""
        places = [place for place in places[:-1] if self._can_be_asked_for(place + self._added)] + places[-1:]
        answers: list[Answer] = []
        for place in places:
            if answers and len(answers[-1].prompt) > longest_prompt:
                break
            answers.append(self._locate(place + self._added))
        self._check_prompts(places[len(answers) - 1] + self._added, answers[-1].row.text)
        rows: list[Row] = []
        for answer in reversed(answers):
            if not any(self._learn_within(row, answer) for row in reversed(rows)):
                answer.row.learned = answer.spans
                rows.append(answer.row)
        return rows[::-1], len(answers) < len(places)

    def learn_prompts(self, row: Row, unlearned: list[int]) -> None:
        """Learns all of the last row but the answers at `unlearned`."""
        begin, spans = 0, []
        for place in (place + self._added for place in unlearned):
            limit_time(SECONDS)
            start = common_length(self._form.prompt(self._messages[:place], self._variables), row.text)
            text = split_thought(self._messages[place]["content"] or "")[1].strip()
            stop = self._form.ending.stop
            end = max(row.text.find(text, start), start) + len(text)
            if (stop_at := row.text.find(stop, end)) >= 0:
                end = stop_at + len(stop)
            spans.append((begin, start))
            begin = end
        row.learned = [*spans, (begin, max(end for _, end in row.learned))]

    def _remark(self, remark: str) -> None:
        if remark not in self.remarks:
            self.remarks.append(remark)

    def _can_be_asked_for(self, place: int) -> bool:
        """Qwen3.5's template renders a greeting only once a question follows, so its model never writes one."""
        if any(message["role"] == "user" for message in self._messages[:place]):
            return True
        try:
            self._locate(place)
        except Refusal:
            self._remark("the model's chat template cannot ask for an answer before any question, so it is not learned")
            return False
        return True

    def _place_thought(self, place: int, message: Message) -> None:
        """Puts an answer's thought where the template looks for it. One that looks nowhere prints it as text."""
        if message["role"] != "assistant":
            return
        form = self._form
        in_text, rest = split_thought(message["content"])
        in_field = message.pop("reasoning_content", "")
        if not self._options.thinking:
            message["content"] = rest
            return
        reads_field = form.reads_thought_field_of_call if "tool_calls" in message else form.reads_thought_field
        if in_text and not in_field and reads_field and form.misreads_thought_in_text:
            in_field, message["content"] = in_text, rest
        if in_field and reads_field:
            message["reasoning_content"] = message["thinking"] = in_field
        elif in_field and not form.drops_thought_in_text:
            message["content"] = with_thought(in_field, message["content"])
        if thought := (in_field or in_text).strip():
            self._variables = {**form.thinking_variables, **self._variables}
            self._thoughts[place] = thought

    def _render(self, end: int, changed: int = -1) -> str:
        """The messages before `end`, with MARK as the content of the one at `changed`."""
        limit_time(SECONDS)
        messages = self._messages[:end]
        messages[changed] = {**messages[changed], "content": MARK}
        return self._form.render(messages, self._variables)[0]

    def _locate(self, place: int) -> Answer:
        limit_time(SECONDS)
        form, message = self._form, self._messages[place]
        row = Row(*form.render(self._messages[: place + 1], self._variables))
        prompt = form.prompt(self._messages[:place], self._variables) if place > 0 else ""
        start = len(prompt) if prompt and row.text.startswith(prompt) else self._find_start(place, prompt, row)

        if place in self._thoughts and "reasoning_content" not in message and form.drops_thought_in_text:
            row, start = self._restore_thought(place, prompt) or (row, start)
        self._check_answer(place, row.text[start:])

        ending = form.call_ending if "tool_calls" in message else form.ending
        if not ending.missing and row.text.endswith(ending.stop + ending.rest):
            end = len(row.text) - len(ending.rest)
        else:
            end = self._append_stop(row, start, ending.stop, ending.missing)
        stop = (end - len(ending.stop), end)

        spans = [(max(begin, start - len(form.header)), end) for begin, end in row.generated if end > start]
        is_marked = bool(spans)
        if not spans:
            spans = [(start, end)]
        elif spans[-1][1] < end:  # A block may leave out the stop token, and the model would then never stop.
            spans.append((max(spans[-1][1], stop[0]), end))
        if empty := _EMPTY_THOUGHT.match(row.text, spans[0][0]):
            is_added = CLOSE not in (message["content"] or "") and not is_marked
            if not self._options.learns_empty_thoughts or (is_added and not self._options.learns_added_thoughts):
                spans[0] = (min(empty.end(), spans[0][1]), spans[0][1])
        return Answer(row, prompt, spans, stop)

    def _find_start(self, place: int, prompt: str, row: Row) -> int:
        """Of an answer in a rendering that does not start with its prompt. May give `row` another text."""
        form = self._form
        shared = common_length(prompt, row.text)
        if prompt and shared >= len(prompt) - len(form.header):
            return min(shared, len(prompt.removesuffix(form.prefill)))

        # The history differs. The answer starts after the last header before its text.
        marked = self._render(place + 1)
        start = common_length(marked.rpartition(MARK)[0] or marked, row.text)
        header = form.header.removesuffix(form.prefill)
        if header and (at := row.text.rfind(header, shared, start)) >= 0:
            start = at + len(header)
        lost = (message["content"] or "" for message in self._messages[:place] if message["role"] != "assistant")
        if any(text in prompt and text not in row.text for text in lost):
            # Mistral's shows the system text only in a prompt that has no answer yet.
            prompt = prompt.removesuffix(form.prefill)
            row.text, row.generated, start = prompt + row.text[start:], [], len(prompt)
        return start

    def _restore_thought(self, place: int, prompt: str) -> tuple[Row, int] | None:
        """DeepSeek-R1's drops even the last answer's thought, although its model writes one after the prompt."""
        _, found, after = self._render(place + 1).rpartition(MARK)
        if not found or prompt.rstrip().endswith(CLOSE):
            return None
        answer = with_thought(self._thoughts[place], split_thought(self._messages[place]["content"])[1])
        if prompt.rstrip().endswith(OPEN):
            answer = answer.removeprefix(OPEN + "\n")
        return Row(prompt + answer + after, []), len(prompt)

    def _append_stop(self, row: Row, start: int, stop: str, missing: str) -> int:
        """Unless the answer has it already. Returns where it ends."""
        at = row.text.rfind(stop, start)
        if at >= 0 and not (missing and row.text[at + len(stop) :].strip()):
            return at + len(stop)
        row.text += missing or stop
        return len(row.text)

    def _learn_within(self, row: Row, answer: Answer) -> bool:
        """Whether a longer rendering has the answer after the same history, and so can teach it."""
        stop_at, end = answer.stop
        if not row.text.startswith(answer.row.text[:stop_at]):
            return False
        # Some templates end an earlier answer with another token. It serves if the model stops there too.
        token = self._form.token_at(row.text, stop_at)
        block_end = next((last for first, last in row.generated if first <= stop_at < last), 0)
        if not token or not (block_end or token in (answer.row.text[stop_at:end], *self._form.vocabulary.stops)):
            return False
        row.learned += [(begin, min(last, stop_at)) for begin, last in answer.spans if begin < stop_at]
        row.learned.append((stop_at, max(stop_at + len(token), block_end)))
        return True

    def _is_shown(self, place: int, end: int, text: str) -> bool:
        """Whether the template prints a message's content, be it escaped or otherwise changed."""
        content = self._messages[place]["content"] or ""
        return split_thought(content)[1].strip() in text or MARK in self._render(end, place)

    def _check_answer(self, place: int, text: str) -> None:
        names = [call["function"]["name"] for call in self._messages[place].get("tool_calls", ())]
        if any(text.count(name) < names.count(name) for name in names):
            raise Unteachable("the model's chat template leaves out a tool call; name a `template` that has tools")
        content = (self._messages[place]["content"] or "").strip()
        if quotes_thought_tags(content) and content not in text:
            raise Unteachable(f"the model's chat template cuts an answer apart where its text has {CLOSE}")
        if not self._is_shown(place, place + 1, text):
            if not names:
                raise Unteachable("the model's chat template leaves out the text of an answer")
            self._remark("the model's chat template has no place for the text beside a tool call")
        if self._thoughts.get(place, "") not in text:
            self._remark("the model's chat template has no place for an answer's thought")

    def _check_prompts(self, last: int, text: str) -> None:
        """A template may hide a message later on, but the answer that follows it must see it."""
        answer = last
        for place in range(last, -1, -1):
            message = self._messages[place]
            if (role := message["role"]) == "assistant":
                answer = place
            elif not self._is_shown(place, answer + 1, text):
                if place > 0 or role != "system":
                    raise Unteachable(f'the model\'s chat template leaves out a message of the role "{role}"')
                self._remark("the model's chat template has no place for a system text")
            for token in self._form.framing_tokens:
                if token in (message["content"] or ""):
                    self._remark(f"a message has {token} in its text, which is read as that special token")
        tool = (self._variables["tools"] or [{}])[0]
        if tool.get("function", {}).get("name", "") not in text:
            self._remark("the model's chat template does not list the tools")
