"""Quoting the strings that Hydra's override grammar rejects, so that quotes for the shell are enough."""

import re
import shlex

from hydra.core.override_parser.overrides_parser import OverridesParser, create_functions
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from neuromtl.errors import InputError

MULTIRUN_ARGUMENTS = {"-m", "--multirun", "hydra.mode=MULTIRUN"}
BRACKETS = {"(": ")", "[": "]", "{": "}"}
#: A quoted string, or one character. An apostrophe inside a word starts no string.
TOKEN = re.compile(r"""(?<!\w)"[^"]*"|(?<!\w)'[^']*'|.""", re.DOTALL)
#: Hydra removes these backslashes outside quotes, and keeps them inside.
ESCAPE = re.compile(r"\\[()\[\]{}:=, ]")


def quote_overrides(arguments: list[str]) -> list[str]:
    """Return ``arguments`` with values quoted where Hydra cannot parse them. Raise InputError if that does not help."""
    is_multirun = not MULTIRUN_ARGUMENTS.isdisjoint(arguments)
    return [_quote_override(argument, is_multirun) for argument in arguments]


def _quote_override(argument: str, is_multirun: bool) -> str:
    key, _, value = argument.partition("=")
    if not value or key.startswith("-") or not (error := _find_error(argument)) or _find_error(f"{key}=0"):
        return argument
    choices = _split_items(value)
    if choices and (len(choices) == 1 or is_multirun):
        quoted = f"{key}={','.join(map(_quote_value, choices))}"
        if not _find_error(quoted):
            return quoted
    sweep_hint = ". For a sweep, add -m." if choices and len(choices) > 1 and not is_multirun else ""
    raise InputError(
        f"Hydra cannot parse {argument} ({error}). If the value is one string, quote it twice: "
        f"{shlex.quote(f'{key}={_quote_string(value)}')}{sweep_hint}"
    )


def _quote_value(value: str) -> str:
    """Return ``value`` with each string that Hydra rejects quoted, also in a list or dict; unchanged if ambiguous."""
    function = re.match(r"(\w+)\s*\(", value)
    is_call = function is not None and function[1] in create_functions().definitions
    if not _find_error(f"key={value}") or is_call or value.startswith(("'", '"')) or ESCAPE.search(value):
        return value
    if value[0] + value[-1] in ("[]", "{}") and (items := _split_items(value[1:-1])):
        if value[0] == "[":
            return f"[{','.join(map(_quote_value, items))}]"
        entries = (item.partition(":") for item in items)
        return "{" + ",".join(key + colon + _quote_value(item.strip()) for key, colon, item in entries) + "}"
    return _quote_string(value)


def _split_items(text: str) -> list[str] | None:
    """Return the parts of ``text`` between commas outside brackets and quotes, or None for unbalanced brackets."""
    items, expected_closers = [""], []
    for token in TOKEN.findall(text):
        if token in BRACKETS:
            expected_closers.append(BRACKETS[token])
        elif token in BRACKETS.values() and (not expected_closers or expected_closers.pop() != token):
            return None
        if token == "," and not expected_closers:
            items.append("")
        else:
            items[-1] += token
    return None if expected_closers else [item.strip() for item in items]


def _quote_string(text: str) -> str:
    return QuotedString(text, Quote.double).with_quotes()


def _find_error(override: str) -> str | None:
    try:
        OverridesParser.create().parse_override(override)
    except HydraException as error:
        return str(error).strip().partition("\n")[0] or "unexpected character"
    return None
