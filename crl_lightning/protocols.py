"""Checking at run time whether a torch module implements a protocol."""

from typing import TypeIs, get_protocol_members


def implements[P](value: object, protocol: type[P]) -> TypeIs[P]:
    """Return whether `value` has every member of `protocol`.

    `isinstance` cannot tell: it bypasses `__getattr__`, through which a torch module gives its
    children, parameters and buffers.
    """
    return all(hasattr(value, name) for name in get_protocol_members(protocol))
