"""The public Python API, as the version that runs this reports it."""

import dataclasses
import inspect

import batchwire

_PROTOCOLS = "iter len bool getitem contains enter exit"


def python_api():
    """Each public name with its parameters, and each class with its public bases and members."""
    api = {}
    for module in batchwire, batchwire.ops:
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            api[path] = [] if value is batchwire.Batch else _parameters(value)  # only loaders make batches
            if not inspect.isclass(value):
                continue
            api |= {f"{path} is a {base.__name__}": [] for base in value.__mro__ if base.__name__[0] != "_"}
            fields = (
                [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            )
            for member in {*dir(value), *fields}:
                if member[0] != "_" or member in (f"__{word}__" for word in _PROTOCOLS.split()):
                    api[f"{path}.{member}"] = _parameters(getattr(value, member, None))
    return api


def _parameters(value):
    """A (name, position, default) for each. A keyword has no position, and a required one no default."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        (
            p.name,
            None if p.kind is p.KEYWORD_ONLY else position,
            None if p.default is p.empty else repr(p.default),
        )
        for position, p in enumerate(parameters)
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
