"""One module per subcommand of `reid`, each with a `main(argv)`."""

import argparse
import difflib
from typing import Any, NoReturn

from data_modules.errors import InputError, unknown_name


class Parser(argparse.ArgumentParser):
    """Arguments of one subcommand. A mistake gets one line, with the option that was probably meant."""

    def __init__(self, prog: str, description: str | None = None, **kwargs: Any) -> None:
        prog = prog if prog.startswith("reid ") else f"reid {prog}"  # subparsers arrive with the prefix
        super().__init__(prog, description=description, **{"allow_abbrev": False, **kwargs})

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        try:
            parsed, extra = super().parse_known_args(args, namespace)
        except InputError:  # argparse reports a missing option before the misspelt one that stands for it
            known = self._option_string_actions
            for word in (word.partition("=")[0] for word in args or ()):
                if (
                    word.startswith("--")
                    and word not in known
                    and difflib.get_close_matches(word, known, 1, 0.8)
                ):
                    raise unknown_name("option", word, known) from None
            raise
        if extra and extra[0].startswith("-"):
            raise unknown_name("option", extra[0].partition("=")[0], self._option_string_actions)
        return parsed, extra

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")
