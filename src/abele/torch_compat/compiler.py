"""`torch.compile`, and the higher-order ops that torch runs through it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch._ops import HigherOrderOperator
from torch.utils import _pytree

flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
_Listener = Callable[[str], None]
_listener: ContextVar[_Listener | None] = ContextVar("listener", default=None)


class _Stance:
    """Torch's own stance is the whole process's. This one is in place while any thread wants it, and acts in those."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    def _callback(self, callback: Any) -> Any:
        if (listener := _listener.get()) is None:
            return self._torchs(callback)
        backend = callback
        while inner := getattr(backend, "_torchdynamo_orig_backend", None) or getattr(backend, "compiler_fn", None):
            backend = inner
        if backend and str(getattr(backend, "__module__", "")).partition(".")[0] not in ("torch", "abele"):
            listener(getattr(backend, "__name__", type(backend).__name__))
        return None

    @contextmanager
    def __call__(self, listener: _Listener) -> Iterator[None]:
        """Inside, functions under `torch.compile` run as they are. `listener` hears of any backend but torch's."""
        from torch._dynamo import eval_frame

        with self._lock:
            if not self._users:
                self._torchs, eval_frame._callback_from_stance = eval_frame._callback_from_stance, self._callback
            self._users += 1
        # With this count open, a function that insists on a whole graph does not miss it.
        count_frames = getattr(eval_frame, "set_fullgraph_compiled_frame_count", int)
        token, count = _listener.set(listener), count_frames(0)
        try:
            yield
        finally:
            count_frames(count)
            _listener.reset(token)
            with self._lock:
                self._users -= 1
                if not self._users:
                    eval_frame._callback_from_stance = self._torchs


uncompiled = _Stance()


def higher_order_name(function: object) -> str:
    return function.name() if isinstance(function, HigherOrderOperator) else ""


def dense_flex_attention(*args: Any, **kwargs: Any) -> object:
    """The op behind `flex_attention`, as ordinary ops."""
    from torch._higher_order_ops.flex_attention import math_attention

    return math_attention(*args, **kwargs)
