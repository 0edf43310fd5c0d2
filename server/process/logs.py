"""Log records as single lines of logfmt or JSON. Whatever a caller wrote is escaped, so it stays a value."""

import datetime
import json
import logging
import re

_PLAIN = re.compile(r"[\w.:/@+-]+", re.ASCII)


def configure_logs(level: str, form: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=form == "json"))
    handler.addFilter(_is_news)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("nnhal").setLevel(level.upper())


def _is_news(record: logging.LogRecord) -> bool:
    """When a caller leaves just as its answer does, gRPC reports that as an error, with a traceback."""
    return not (record.name.startswith("grpc") and str(record.msg).startswith("ExecuteBatchError"))


class _Formatter(logging.Formatter):
    """Further fields come as `extra={"fields": {...}}`."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        fields = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(fields)
        return " ".join(
            f"{key}={value if _PLAIN.fullmatch(str(value)) else json.dumps(value)}"
            for key, value in fields.items()
        )
