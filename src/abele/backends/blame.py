"""Names the user's line in an error of a compiled step, whose traceback holds none of their code."""

from abele.trace.lines import user_line


def blame(error: BaseException, line: str | None) -> BaseException:
    """`error`, naming `line` unless it already names one from further in."""
    if line and isinstance(error, Exception) and not hasattr(error, "abele_line"):
        vars(error)["abele_line"] = line
        remark = f"The operation was compiled from {line}"
        # What the user's own function raised keeps its arguments, and so does any error that is more than a message.
        if not user_line(error) and error.args == (str(error),):
            error.args = (f"{error}\n{remark}",)
        else:
            error.add_note(remark)
    return error
