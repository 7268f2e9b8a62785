"""Jinja as transformers sets it up for chat templates. A template comes with a model, so it is not trusted."""

import json
import re
import sys
from collections.abc import Callable
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from . import InputError

Span = tuple[int, int]  # Of characters: the first, and the one after the last.

_OLDEST_JINJA = (3, 1, 6)  # Earlier sandboxes have known ways out.
_LONGEST_TEXT = 1 << 26
_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS_ATTRIBUTES: dict[type, frozenset[str]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset({"endswith", "lstrip", "replace", "rstrip", "split", "startswith", "strip"}),
    LoopContext: frozenset({"first", "index", "index0", "last", "nextitem", "previtem"}),
}
_SPELLING = re.compile(r'"\\u0000spelled ([-+.\deE]+)"')


class Broken(Exception):
    """No conversation should be given to the template. The message is worded to follow "cannot be used:"."""


class Refusal(Exception):
    """The template cannot render this conversation. It may well render others."""


class SpelledNumber:
    """A number that Python would print otherwise than the row has it, as it would 1.50."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __repr__(self) -> str:
        return self._spelling


def number_as_spelled(spelling: str) -> float | SpelledNumber:
    return float(spelling) if repr(float(spelling)) == spelling else SpelledNumber(spelling)


def _stand_in(value: object) -> str:
    if isinstance(value, SpelledNumber):
        return f"\0spelled {value}"
    raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")


def to_json(
    x: object, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's own filter, it escapes nothing for HTML."""
    text = json.dumps(
        x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys, default=_stand_in
    )
    return _SPELLING.sub(r"\1", text)


def _raise_exception(message: object) -> NoReturn:
    raise Refusal(message)


def _forbid_private(name: object) -> None:
    if isinstance(name, str) and name.startswith("_"):
        raise SecurityError(f"it reaches for Python's own attribute {name}")


class _Namespace(Namespace):
    """Libraries look for methods such as __html__ on any object, and a namespace would let a template supply them."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        values = dict(*args, **kwargs)
        for name in values:
            _forbid_private(name)
        Namespace.__init__(self, values)

    def __setitem__(self, name: str, value: Any) -> None:
        _forbid_private(name)
        Namespace.__setitem__(self, name, value)


class _DictMaker:
    """Stands for the class dict, whose unbound methods would change any dict."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _Sandbox(ImmutableSandboxedEnvironment):
    """The sandbox's general checks take most of a rendering's time, so what is plainly harmless passes before them."""

    on_generation: Callable[[str], None]

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else Undefined(None, obj, attribute)
        if attribute in _HARMLESS_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is _Namespace and not attribute.startswith("_"):
            return getattr(obj, attribute, _ABSENT)
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(obj) is BuiltinMethodType and type(obj.__self__) in (str, dict):
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return obj(*args, **kwargs)
        return super().call(context, obj, *args, **kwargs)

    def unsafe_undefined(self, obj: Any, attribute: str) -> Undefined:
        _forbid_private(attribute)  # Jinja would print nothing, and go on.
        return super().unsafe_undefined(obj, attribute)


_ABSENT = Undefined("a namespace lacks the attribute that is used")


class _GenerationTag(Extension):
    """{% generation %} ... {% endgeneration %} encloses what the assistant writes."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_report"), [], [], body).set_lineno(line)

    def _report(self, caller: Callable[[], str]) -> str:
        text = caller()
        assert isinstance(self.environment, _Sandbox)
        self.environment.on_generation(text)
        return text


class Template:
    """Raises Broken, here and in render()."""

    def __init__(self, source: str, now: datetime) -> None:
        if tuple(map(int, re.findall(r"\d+", jinja2.__version__))) < _OLDEST_JINJA:
            raise InputError(
                f"jinja2 {jinja2.__version__} cannot run a model's chat template safely. "
                f"Run `{sys.executable} -m pip install --upgrade jinja2`."
            )
        self._sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self._sandbox.filters["tojson"] = to_json
        self._globals = {
            **self._sandbox.globals,
            "dict": _DictMaker(),
            "namespace": _Namespace,
            "raise_exception": _raise_exception,
            "strftime_now": lambda format: now.strftime(format),
        }
        try:
            self._template = self._sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise Broken(f"line {error.lineno} is not valid Jinja: {str(error.message).rstrip('.')}") from error
        except (SyntaxError, RecursionError) as error:
            raise Broken("it is nested too deeply") from error
        self._template.globals = {}  # Every rendering would copy them once more.

    def render(self, variables: dict[str, Any]) -> tuple[str, list[Span]]:
        """The text, and where its generation blocks lie. Raises Refusal."""
        parts: list[str] = []
        blocks: list[tuple[int, str]] = []
        self._sandbox.on_generation = lambda block: blocks.append((sum(map(len, parts)), block))
        context = self._template.new_context({**self._globals, **variables}, shared=True)
        try:
            parts.extend(self._template.root_render_func(context))
            text = "".join(parts)
        except (SecurityError, OverflowError) as error:
            raise Broken(str(error).rstrip(".")) from error
        except RecursionError as error:
            raise Broken("it calls itself without end") from error
        except (Refusal, MemoryError):
            raise
        except Exception as error:
            raise Refusal(f"{type(error).__name__}: {error}") from error
        if len(text) > _LONGEST_TEXT:
            raise Broken(f"it makes more than {_LONGEST_TEXT:,} characters of one conversation")

        spans: list[Span] = []
        for printed, block in blocks:  # A block inside a macro comes out only after all that the macro has before it.
            begin = text.find(block, max(printed, spans[-1][1] if spans else 0))
            if block and begin >= 0:
                spans.append((begin, begin + len(block)))
        return text, spans
