"""The tokens file: a line `NAME sha256:HEX` for each bearer token, so the server holds no secret."""

import hashlib
import re
import secrets

NAME = re.compile(r"[\w.@:/-]{1,128}", re.ASCII)
_LINE = re.compile(rf"\s*({NAME.pattern})\s+sha256:([0-9a-f]{{64}})\s*", re.ASCII)


def fingerprint(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def new_token(name: str) -> tuple[str, str]:
    """A token, and the line that admits it."""
    token = f"nnhal_{secrets.token_urlsafe(32)}"
    return token, f"{name} sha256:{fingerprint(token)}\n"


def parse_tokens(text: str) -> dict[str, str]:
    """Callers' names by fingerprint. An error never quotes a line, which may hold a token by mistake."""
    names: dict[str, str] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        if not (match := _LINE.fullmatch(entry)):
            raise ValueError(f"line {number} is not `NAME sha256:HEX`, as `nnhal token` writes it")
        if names.setdefault(match[2], match[1]) != match[1]:
            raise ValueError(f"line {number} gives a token a second name")
    return names
