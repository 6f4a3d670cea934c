"""torch.compile reads Python's bytecode. It is shown a call as one function, which it runs on fake tensors."""

from typing import Any

import torch

from einfold.arrays import Array
from einfold.arrays.torch_tensors import PLAIN_TYPES
from einfold.core.config import Config
from einfold.frontend.dispatch import SPARSE_ROUTES, Dispatcher
from einfold.frontend.fallbacks import call_of
from einfold.frontend.notation import Subscripts
from einfold.frontend.planner import plan_call
from einfold.frontend.request import Request

from . import Tracer

_SUBSCRIPTS, _CONFIG = map(Request._fields.index, ("subscripts", "config"))
_unread = torch.compiler.disable(Dispatcher(plan_call, Tracer()).run)  # type: ignore[no-untyped-call]


def record(request: tuple[Any, ...], operands: tuple[Array, ...], *options: Any) -> Array:
    """The arguments are `Dispatcher.run`'s. torch.compile reads this function too."""
    fields = Request(*request)
    if not isinstance(operands[0], torch.Tensor) or callable(fields.optimize):  # a graph cannot hold these
        return _unread(request, operands, *options)
    if any(type(array) in SPARSE_ROUTES for array in (*operands, *options)):
        return _unread(request, operands, *options)
    if fields.groups is not None and not isinstance(options[-2], torch.Tensor):
        # As a tensor, the runs are data, so the graph need not be compiled again for each new value.
        *others, runs, rows = options
        to_tensor = torch.tensor if isinstance(runs, (list, tuple)) else torch.as_tensor  # which fixes a list's values
        options = *others, to_tensor(runs, device="cpu"), rows
    if not all(type(array) in PLAIN_TYPES for array in (*operands, *options) if isinstance(array, torch.Tensor)):
        # The compiler knows how to keep a subclass's meaning through torch's own functions.
        if options:
            return _unread(request, operands, *options)
        return call_of(torch, fields, operands, None)()
    labels = tuple(fields.subscripts) if isinstance(fields.subscripts, Subscripts) else None
    config = None if fields.config is None else tuple(fields.config.keywords.items())
    plain = list(fields)  # an older torch cannot read `_replace`
    plain[_SUBSCRIPTS], plain[_CONFIG] = fields.subscripts if labels is None else None, None
    return _in_graph(tuple(plain), labels, config, operands, *options)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(fields: tuple[Any, ...], labels: Any, config: Any, operands: tuple[Array, ...], *options: Any) -> Array:
    request = Request(*map(_fixed, fields))._replace(config=None if config is None else Config(**dict(config)))
    if labels is not None:
        request = request._replace(subscripts=Subscripts(*labels))
    return _unread(request, tuple(operands), *map(_fixed, options))


def _fixed(value: Any) -> Any:
    """A symbolic number's value. The code is compiled again for another."""
    if type(value) is tuple:
        return tuple(map(_fixed, value))
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else value
