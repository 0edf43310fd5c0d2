"""The tokens file: a line `NAME sha256:HEX` for each bearer token, so the server holds no secret."""

import hashlib
import logging
import re
import secrets
from pathlib import Path

log = logging.getLogger("nnhal")

NAME = re.compile(r"[\w.@:/-]{1,128}", re.ASCII)
_LINE = re.compile(rf"\s*({NAME.pattern})\s+sha256:([0-9a-f]{{64}})\s*", re.ASCII)


def fingerprint(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def new_token(name: str) -> tuple[str, str]:
    """A token, and the line that admits it."""
    token = f"nnhal_{secrets.token_urlsafe(32)}"
    return token, f"{name} sha256:{fingerprint(token)}\n"


def parse_tokens(data: bytes) -> tuple[dict[str, str], list[str]]:
    """Callers' names by fingerprint, and what is wrong with the lines that admit nobody.

    A fault never quotes its line, which may hold a token by mistake.
    """
    names: dict[str, str] = {}
    faults, ambiguous = [], set()
    for number, line in enumerate(data.splitlines(), 1):
        if not (entry := line.decode("utf-8-sig", "replace").partition("#")[0].strip()):
            continue
        if not (match := _LINE.fullmatch(entry)):
            faults.append(f"line {number} is not `NAME sha256:HEX`, as `nnhal token` writes it")
        elif names.setdefault(match[2], match[1]) != match[1]:
            faults.append(f"line {number} gives a token a second name")
            ambiguous.add(match[2])
    return {token: name for token, name in names.items() if token not in ambiguous}, faults


class TokensFile:
    """Admits the tokens on the file's sound lines as last read, and so nobody while it cannot be read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._contents: bytes | None = None
        self.names: dict[str, str] = {}
        self.faults: list[str] = []
        self._load()

    def reload(self) -> bool:
        """Says whether the file has changed."""
        before = self._contents
        self._load()
        if changed := self._contents != before:
            log.info("reloaded %s", self._path)
            self.log_faults()
        return changed

    def log_faults(self) -> None:
        if self.faults:
            log.error("%s admits %d tokens, as %s", self._path, len(self.names), "; ".join(self.faults[:10]))

    def _load(self) -> None:
        try:
            contents = self._path.read_bytes()
        except OSError as error:
            self._contents, self.names, self.faults = None, {}, [f"it cannot be read: {error.strerror}"]
            return
        if contents != self._contents:
            self._contents = contents
            self.names, self.faults = parse_tokens(contents)
