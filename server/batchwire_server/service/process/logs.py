"""A shared server's log, on standard error."""

import datetime as dt
import json
import logging
import os


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": dt.datetime.fromtimestamp(record.created, dt.UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure(form: str, level: str) -> None:
    handler = logging.StreamHandler()
    if form == "json":
        handler.setFormatter(JsonFormatter())
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its C core writes lines of its own
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    number = logging.getLevelNamesMapping()[level.upper()]
    # Libraries stay at warnings whatever the level: botocore's debug lines hold credentials.
    logging.basicConfig(handlers=[handler], level=max(number, logging.WARNING))
    logging.getLogger("batchwire_server").setLevel(number)
    logging.captureWarnings(True)
