"""A loader's data as a message, with a name in place of each Python object."""

import datetime as dt
from typing import Any

from batchwire._shared.data.dataset import Dataset, Mix, PythonSource
from batchwire._shared.data.tokenizer_chat import ChatSettings
from batchwire._shared.data_messages import data_to_message
from batchwire._shared.finishing import datasets_in
from batchwire._shared.user_code import dump_code
from batchwire._transport.embedded import Code
from batchwire.v1 import batchwire_pb2 as pb


def describe_data(data: Dataset | Mix) -> tuple[pb.Data, list[Code]]:
    """Maps of one function share its name, and so one pool, which has the most workers that any asks for."""
    code: dict[str, Code] = {}
    by_identity: dict[int, str] = {}
    by_pickle: dict[bytes, str] = {}

    def name_code(obj: Any) -> str:
        name = f"<python {len(code)}>"
        if isinstance(obj, PythonSource):
            code[name] = Code(name, obj.kind, obj.workers, dump_code(obj.obj, obj.worker_init, obj.sharded))
            return name
        if id(obj) not in by_identity:
            pickled = dump_code(obj)
            name = by_identity[id(obj)] = by_pickle.setdefault(pickled, name)
            code.setdefault(name, Code(name, "map", None, pickled))
        return by_identity[id(obj)]

    message = data_to_message(data, name_code)
    for op in (op for dataset in datasets_in(message) for op in dataset.ops):
        if op.name == "Map" and "workers" in op.arguments:
            if workers := op.arguments["workers"].integer:
                pool = code[op.arguments["f"].text]
                code[pool.name] = pool._replace(workers=max(pool.workers or 0, workers))
            del op.arguments["workers"]
        if op.name == "Chat" and not op.arguments["date"].text:
            settings = ChatSettings.of(op.arguments["tokenizer"].text)
            if settings.prints_date(op.arguments["template"].text):  # The day must not change in mid-job.
                op.arguments["date"].text = dt.date.today().isoformat()
    return message, list(code.values())
