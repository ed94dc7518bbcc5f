"""The one exception that means "the input is at fault"."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy; commands print it with no traceback."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the likeliest correction."""
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f"Did you mean '{close[0]}'? " if close else ""
    shown = ", ".join(choices[:30]) + (", ..." if len(choices) > 30 else "")
    listing = "" if close and len(choices) > 30 else f"Choose from: {shown or '(there are none)'}."
    return InputError(f"Unknown {kind} '{name}'. {hint}{listing}".strip())


def missing_extra(purpose: str, extra: str) -> InputError:
    """pip takes the extra's list from the installed package, so this works from a clone, a wheel or a URL."""
    return InputError(f"{purpose} needs more packages. Run: pip install 'reid-lightning[{extra}]'")
