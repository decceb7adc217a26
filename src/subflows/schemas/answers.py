"""Reading a structured answer out of a reply. It lives in the sandbox package, since children need it too."""

from subflows_sandbox.shared.schemas.answers import OutputError, read_answer

__all__ = ["OutputError", "read_answer"]
