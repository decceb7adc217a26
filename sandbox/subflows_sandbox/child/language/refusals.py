"""The two ways in which the language says no: before a script runs, and while it runs."""


class Refusal(Exception):
    """Source that will not be run. Lines and columns count from 1, in the source as it was sent."""

    def __init__(self, message: str, line: int, column: int, hint: str) -> None:
        super().__init__(message)
        self.message = message
        self.line = line
        self.column = column
        self.hint = hint


class Forbidden(AttributeError):
    """An attribute that is out of reach. `hasattr` and `getattr` with a default treat it as missing."""

    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message)
        self.hint = hint
