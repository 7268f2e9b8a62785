"""Ollama's Modelfile. Its template is in Go's language, and is worked out from what the Jinja one renders."""

import json
import re
from datetime import datetime
from typing import Any

from . import limit_time
from ._sandbox import Broken, Refusal, Template

_SYSTEM, _QUESTION, _ANSWER = "\ue000S\ue000", "\ue000Q\ue000", "\ue000A\ue000"
_ROLES = {_SYSTEM: "system", _QUESTION: "user", _ANSWER: "assistant"}
_SECONDS = 10


def _literal(text: str) -> str:
    """As an action, so that nothing in a user's text can end the template or be run by it."""
    quoted = json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', r"\x22")
    return f'{{{{ "{quoted}" }}}}' if text else ""


def _texts_around(template: Template, variables: dict[str, Any], *marks: str) -> list[str]:
    messages = [{"role": _ROLES[mark], "content": mark} for mark in marks]
    text = template.render({**variables, "messages": messages, "add_generation_prompt": True})[0]
    if re.findall("|".join(_ROLES), text) != list(marks):
        raise Refusal("it leaves out a message, or moves one")
    return re.split("|".join(_ROLES), text)


def _go_template(source: str, variables: dict[str, Any], added_bos: str) -> str:
    template = Template(source, datetime.now())
    opening, before_answer, after_answer, prompt = _texts_around(template, variables, _QUESTION, _ANSWER, _QUESTION)
    opening = opening.removeprefix(added_bos)
    try:
        before_system, after_system, _ = _texts_around(template, variables, _SYSTEM, _QUESTION)
    except Refusal:  # It has no such role, so the text leads the first question.
        before_system, after_system = opening, "\n\n"
    return (
        f"{{{{ if .System }}}}{_literal(before_system.removeprefix(added_bos))}{{{{ .System }}}}"
        f"{_literal(after_system)}{{{{ else }}}}{_literal(opening)}{{{{ end }}}}\n"
        "{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}\n"
        '{{- if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if $last }}}}{_literal(prompt)}{{{{ else }}}}{_literal(before_answer)}{{{{ end }}}}\n"
        '{{- else if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if not $last }}}}{_literal(after_answer)}{{{{ end }}}}\n"
        "{{- end }}{{ end }}"
    )


def modelfile(weights: str, source: str | None, variables: dict[str, Any], added_bos: str, stops: list[str]) -> str:
    """`added_bos` is what the tokenizer puts before a prompt. Without TEMPLATE, Ollama goes by the GGUF file's own."""
    lines = [f"FROM ./{weights}"]
    limit_time(_SECONDS)
    try:
        if source:
            lines.append(f'TEMPLATE """{_go_template(source, variables, added_bos)}"""')
    except (Broken, Refusal):
        lines.append("# The chat template has no simple form in Go's language, so Ollama chooses one.")
    limit_time(0)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    return "\n".join(lines) + "\n"
