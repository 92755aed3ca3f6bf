"""Finding the pipelines in the text of a sh or bash script."""

from __future__ import annotations

import re
from typing import NamedTuple

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_OPERATOR = re.compile(r"\n|;;&?|;&?|&&|\|[|&]?|&(?!>)|[()]")
_REDIRECTION = re.compile(r"\d*(<<<|<<-?|&>>?|[<>]&|>[>|]|<>|[<>](?!\())")
_QUOTED = re.compile(r"\$'(?:\\.|[^'\\])*'|'[^']*'", re.DOTALL)
_ESCAPED = re.compile(r"\\.|`(?:\\.|[^`\\])*`", re.DOTALL)
_BETWEEN_PIPELINES = ("\n", ";", "&", "&&", "||", "!", "then", "elif", "else", "do")
_CLOSERS = {"(": ")", "{": "}", "if": "fi", "while": "done", "until": "done", "for": "done", "select": "done"}
_CASE_ENDS = (";;", ";&", ";;&", "esac")


class Stage(NamedTuple):
    start: int
    end: int
    words: list[str]  # as written, without redirections; none for a compound command


class _Token(NamedTuple):
    kind: str  # operator, redirection, word or end
    text: str
    start: int
    end: int


def find(script: str, shortest: int = 2) -> list[list[Stage]]:
    """Every pipeline of `shortest` or more stages, inner ones first. Raises ValueError if the syntax is wrong."""
    parser = _Parser(script)
    parser.commands("")
    return [stages for stages in parser.pipelines if len(stages) >= shortest]


class _Parser:
    def __init__(self, script: str) -> None:
        self.pipelines: list[list[Stage]] = []
        self._script = script
        self._at = self._taken_to = 0
        self._next: _Token | None = None
        self._here_documents: list[str] = []  # a pattern for the closing line of each pending here-document

    def commands(self, *closers: str) -> str:
        """Read up to and including one of the closers, and return it."""
        while self._peek().text not in closers:
            if self._peek().text in _BETWEEN_PIPELINES:
                self._take()
            else:
                self._pipeline()
        return self._take().text if self._peek().text else ""

    def _pipeline(self) -> None:
        stages = [self._command()]
        while self._peek().text in ("|", "|&"):
            self._take()
            self._skip("\n")
            stages.append(self._command())
        self.pipelines.append(stages)

    def _command(self) -> Stage:
        start, words = self._peek().start, []
        self._skip("time")
        self._skip("-p")
        is_compound = self._compound()
        while self._peek().kind in ("word", "redirection") and not (is_compound and self._peek().kind == "word"):
            token = self._take()
            words += [token.text] if token.kind == "word" else []
            if (words[:1] == ["function"] and len(words) == 2) or (len(words) == 1 and self._peek().text == "("):
                self._skip("(")
                self._skip(")")
                self._skip("\n")
                return Stage(start, self._command().end, [])
        if self._taken_to <= start:
            raise ValueError(f"unexpected {self._peek().text!r}")
        return Stage(start, self._taken_to, words)

    def _compound(self) -> bool:
        opener = self._peek().text
        if opener not in (*_CLOSERS, "case", "[["):
            return False
        self._take()
        if opener == "[[":
            self._take_through("]]")
        elif opener == "case":
            self._case()
        else:
            if opener in ("for", "select"):
                self._take_through("do")
            self.commands(_CLOSERS[opener])
        return True

    def _case(self) -> None:
        self._take_through("in")
        while True:
            self._skip("\n")
            if self._take().text == "esac":
                return
            self._take_through(")")
            if self.commands(*_CASE_ENDS) == "esac":
                return

    def _skip(self, text: str) -> None:
        while self._peek().text == text:
            self._take()

    def _take_through(self, text: str) -> None:
        while self._take().text != text:
            pass

    def _take(self) -> _Token:
        token, self._next = self._peek(), None
        if token.kind == "end":
            raise ValueError("the script ends too soon")
        self._taken_to = token.end
        return token

    def _peek(self) -> _Token:
        if self._next is None:
            self._match(_BLANKS)
            start = self._at
            kind = self._scan()
            self._next = _Token(kind, self._script[start : self._at], start, self._at)
            while self._next.text == "\n" and self._here_documents:
                last_line = re.compile(self._here_documents.pop(0), re.MULTILINE).search(self._script, self._at)
                self._at = last_line.end() if last_line else len(self._script)
        return self._next

    def _scan(self) -> str:
        if self._at >= len(self._script):
            return "end"
        if self._sees("(("):
            self._parentheses()
            return "word"
        if self._match(_OPERATOR):
            return "operator"
        redirection = self._match(_REDIRECTION)
        if not redirection:
            self._word()
            return "word"
        self._match(_BLANKS)
        target = re.sub(r"""['"\\]""", "", self._word())
        if redirection[1] in ("<<", "<<-"):
            self._here_documents.append(("^\t*" if redirection[1] == "<<-" else "^") + re.escape(target) + "$")
        return "redirection"

    def _word(self) -> str:
        start = self._at
        while self._at < len(self._script):
            if self._sees("<(", ">("):
                self._substitution()
            elif self._sees("(") and self._at > start and self._script[self._at - 1] in "=@?*+!":  # array or glob
                self._parentheses()
            elif self._sees(*" \t\n;&|()<>"):
                break
            else:
                self._piece()
        return self._script[start : self._at]

    def _piece(self, in_quotes: bool = False) -> None:
        """Skip one character, or the whole quotation or expansion that begins with it."""
        if self._at >= len(self._script):
            raise ValueError("a quotation or an expansion is not closed")
        if self._match(_ESCAPED) or (not in_quotes and self._match(_QUOTED)):
            return
        if self._sees("$(("):
            self._at += 1
            self._parentheses()
        elif self._sees("$("):
            self._substitution()
        elif self._sees('"', "${"):
            closer = '"' if self._sees('"') else "}"
            self._at += 1
            while not self._sees(closer):
                self._piece(in_quotes or closer == '"')
            self._at += 1
        else:
            self._at += 1

    def _parentheses(self) -> None:
        self._at += 1
        while not self._sees(")"):
            if self._sees("("):
                self._parentheses()
            elif self._sees(" #", "\t#", "\n#"):
                self._at += 1
                self._match(_BLANKS)
            else:
                self._piece()
        self._at += 1

    def _substitution(self) -> None:
        taken_to = self._taken_to
        self._at += 2
        self.commands(")")
        self._taken_to = taken_to

    def _sees(self, *texts: str) -> bool:
        return self._script.startswith(texts, self._at)

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self._script, self._at)
        self._at = found.end() if found else self._at
        return found
