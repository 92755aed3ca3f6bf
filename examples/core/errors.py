"""The one error that the scripts report without a traceback."""


class UserError(Exception):
    """Something that the person running the script can put right."""

    def __init__(self, cause: str, next_step: str) -> None:
        super().__init__(cause, next_step)
        self.cause = cause
        self.next_step = next_step

    def __str__(self) -> str:
        return f"{self.cause}. {self.next_step}."
