"""Two simulated GPUs, for a PyTorch that was built without CUDA. `install` changes torch for the whole process.

Their tensors say that they are on a GPU and are computed on the CPU. The rules of the real thing are checked: which
devices may meet in an op, which ops have kernels, what a capture allows, and what a stream has waited for.
`pytest --gpu=simulated` runs any tests on them.
"""

import contextlib
import functools
import os
import threading
from collections import Counter

import torch
from gpu import fused_kernels
from gpu.fake_device import allow_cuda_tensors, cpu_only_ops
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from abele.ir.trees import leaves, map_leaves
from abele.torch_compat import inductor
from abele.torch_compat.fake import become_real

aten = torch.ops.aten
CPU, _VE = torch.device("cpu"), torch.device("ve")
#: What has happened, in order, and how often each op was launched from Python.
log, launched = [], Counter()
WAITS = {
    "_local_scalar_dense",
    "nonzero",
    "equal",
    "_linalg_check_errors",
    "_linalg_svd",
    "_ctc_loss",
    "masked_select",
}
_NO_INTEGERS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "convolution", "max_pool2d_with_indices"}
_TAKES_HOST_INDICES = {
    "_pack_padded_sequence",
    "index",
    "index_put",
    "index_put_",
    "_index_put_impl_",
    "_ctc_loss",
    "_ctc_loss_backward",
}


class _Current(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


_current = _Current()


def _index(device=None):
    index = device if isinstance(device, int) or device is None else torch.device(device).index
    return _current.device if index is None or index < 0 else index


class Event:
    def __init__(self, stream):
        self.uploads, self.downloads = list(stream.uploads), list(stream.downloads)

    def synchronize(self):
        _refuse_in_capture("waiting for the GPU")
        for copy in (*self.uploads, *self.downloads):
            copy()


class Stream:
    """A copy from or to pinned memory stays undone, and its target spoiled, until something waits for it."""

    def __init__(self, device=None):
        self.index, self.uploads, self.downloads, self.graph = _index(device), [], [], None

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        for copy in event.uploads:
            copy()

    def wait_stream(self, other):
        self.wait_event(Event(other))

    def synchronize(self):
        Event(self).synchronize()
        self.uploads, self.downloads = [], []
        log.append(("wait", self))


DEFAULT_STREAMS = Stream(0), Stream(1)


def current_stream(device=None):
    return _current.streams.get(_index(device), DEFAULT_STREAMS[_index(device)])


@contextlib.contextmanager
def device(chosen):
    before, _current.device = _current.device, _index(chosen)
    try:
        yield
    finally:
        _current.device = before


@contextlib.contextmanager
def stream(chosen):
    before, _current.streams[chosen.index] = current_stream(chosen.index), chosen
    try:
        with device(chosen.index):
            yield
    finally:
        _current.streams[chosen.index] = before


def _refuse_in_capture(what):
    if graph := current_stream().graph:
        graph.broken = True
        raise RuntimeError(f"CUDA error: {what} is not permitted when the stream is capturing")


class CUDAGraph:
    """Records the ops of one stream with their very tensors. Ops on any other stream run, and are not recorded."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.stream, self.ops, self.undo, self.broken = current_stream(), [], [], False
        assert self.stream not in DEFAULT_STREAMS, "CUDA graphs must be captured on a non-default stream."
        self.stream.graph = self
        log.append(("capture", self.stream.index, capture_error_mode))

    def capture_end(self):
        assert current_stream() is self.stream, "Capture must end on the same stream it began on."
        self.stream.graph = None
        for tensor, value in reversed(self.undo):
            tensor.copy_(value)
        if self.broken:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def replay(self):
        _refuse_in_capture("replaying a graph")
        log.append(("replay", self.stream.index))
        (queue := current_stream(self.stream.index)).wait_stream(queue)
        for op, args, kwargs, results in self.ops:
            for old, new in zip(results, leaves(op(*args, **kwargs), torch.Tensor), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def pool(self):
        return id(self)


class OnGpu(torch.Tensor):
    """To torch's C++ it is on a "ve" device, since autograd refuses an accelerator that the build lacks."""

    is_cuda, device = True, property(lambda self: self.place)
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, where):
        with _disable_current_modes():
            tensor = torch.Tensor._make_subclass(cls, host, dispatch_device=True, device_for_backend_keys=_VE)
        tensor.place = where
        return tensor

    def host(self):
        tensor = torch.empty(0, dtype=self.dtype).set_(
            self.untyped_storage(), self.storage_offset(), self.shape, self.stride()
        )
        torch._C._set_conj(tensor, self.is_conj())
        torch._C._set_neg(tensor, self.is_neg())
        return tensor

    def to(self, *args, **kwargs):
        here = lambda given: torch.device("ve", self.place.index) if given == self.place else given  # noqa: E731
        return super().to(*map_leaves(here, args, torch.device), **map_leaves(here, kwargs, torch.device))

    @property
    def data(self):
        return super().data

    @data.setter
    def data(self, value):
        """A real GPU's tensor may take the place of the host's, and the other way round."""
        if isinstance(value, OnGpu):
            return torch.Tensor.data.__set__(self, value)
        become_real(self, value.detach().requires_grad_(self.requires_grad))

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if torch.overrides.has_torch_function_unary(self):
            return torch.overrides.handle_torch_function(torch.Tensor.numpy, (self,), self, force=force)
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy.")
        return self.cpu().numpy(force=True)

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __repr__(self):
        return f"{self.host()} on {self.place}"

    def __deepcopy__(self, memo):
        return self.detach().clone()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.prim.device.default:
            return torch.device("ve", args[0].place.index)
        return _launch(op, *args, **(kwargs or {}))


def _check_devices(op, name, args, kwargs):
    tensors = leaves((args[0], args[2:]) if name in _TAKES_HOST_INDICES else (args, kwargs), torch.Tensor)
    places = {tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu}
    places |= {tensor.device for tensor in _written(op, args, kwargs)}
    places |= {args[0].device} if name in _TAKES_HOST_INDICES else set()
    places |= {tensor.device for tensor in leaves(args, OnGpu)}
    if len(places) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {places}")
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in cpu_only_ops() or (name in _NO_INTEGERS and not (args[0].is_floating_point() or args[0].is_complex())):
        raise NotImplementedError(f"Could not run {op} with arguments from the 'CUDA' backend.")


def _written(op, args, kwargs):
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    names = [argument.name for argument in op._schema.arguments if argument.alias_info and argument.alias_info.is_write]
    return leaves([given.get(name) for name in names], torch.Tensor)


def _launch(op, *args, **kwargs):
    name, given = op.overloadpacket.__name__, leaves((args, kwargs), torch.Tensor)
    where = kwargs.get("device") or next(tensor.device for tensor in given if isinstance(tensor, OnGpu))
    where = leaves(args[0], torch.Tensor)[0].device if name in ("copy_", "_foreach_copy_") else where
    where = where if where.type == "cpu" else torch.device("cuda", _index(where))
    if name in ("copy_", "_to_copy", "_foreach_copy_"):
        if len({where, *(tensor.device for tensor in given)}) > 1:
            _refuse_in_capture("a copy between devices")
            source = args[name == "copy_"]
            log.extend(("download", x.data_ptr()) for x in leaves(source, OnGpu) if where == CPU)
    else:
        _check_devices(op, name, args, kwargs)
    if name in WAITS or (torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name):
        _refuse_in_capture(name)
    if name.startswith("convolution"):
        log.append(("convolution", torch.backends.cudnn.conv.fp32_precision))
    written = _written(op, args, kwargs)
    queue = current_stream(where if where.type == "cuda" else leaves((args, kwargs), OnGpu)[0].device)
    launched[name] += not op.is_view and not queue.graph
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowAutograd():
        hosts = {id(tensor): tensor.host() for tensor in given if isinstance(tensor, OnGpu)}
        plain, options = map_leaves(lambda tensor: hosts[id(tensor)], (args, kwargs), OnGpu)
        options |= {"device": CPU} if "device" in options else {}
        is_later = name == "copy_" and args[2:] == (True,)
        if is_later and _is_pinned(args[1]):
            log.append(("upload", queue, len(args[1])))
            queue.uploads.append(_later(*plain[:2]))
            return args[0]
        if not op.is_view:
            queue.wait_stream(queue)
        if is_later and _is_pinned(args[0]):
            queue.downloads.append(_later(plain[0], plain[1].clone()))
            return args[0]
        if where == CPU:
            Event(queue).synchronize()
        if queue.graph:
            queue.graph.undo += [(hosts[id(tensor)], hosts[id(tensor)].clone()) for tensor in written if tensor.numel()]
        result = op(*plain, **options)
        if queue.graph and not op.is_view and "empty" not in name:
            queue.graph.ops.append((op, plain, options, leaves(result, torch.Tensor)))
        for tensor in written:
            host = hosts.get(id(tensor), tensor)
            if (host.shape, host.stride(), host.data_ptr()) != (tensor.shape, tensor.stride(), tensor.data_ptr()):
                _follow(tensor, host)
    back = {id(hosts.get(id(tensor), tensor)): tensor for tensor in written}

    def wrapped(tensor):
        return back[id(tensor)] if id(tensor) in back else tensor if where == CPU else OnGpu(tensor.detach(), where)

    return (
        (wrapped(result[0]), result[1])
        if name == "_pack_padded_sequence"
        else map_leaves(wrapped, result, torch.Tensor)
    )


def _follow(tensor, host):
    """Take the shape and the memory that an op has given to `host`."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    aten.set_.source_Storage_storage_offset.redispatch(
        keys, tensor, host.untyped_storage(), host.storage_offset(), host.shape, host.stride()
    )


def _later(target, source):
    target.view(-1).view(torch.uint8).fill_(0x7F)
    return functools.cache(lambda: target.copy_(source))


def _is_pinned(tensor):
    return isinstance(tensor, torch.Tensor) and tensor.is_cpu and hasattr(tensor.untyped_storage(), "pinned")


def _pinned(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def _empty(*args, pin_memory=False, _torchs=torch.empty, **kwargs):
    return _pinned(_torchs(*args, **kwargs)) if pin_memory else _torchs(*args, **kwargs)


with_fusion = inductor.fused_kernels


def without_fusion(graph, examples):
    """In Inductor's place: the graph that it would be given, op by op."""
    assert all(isinstance(example, FakeTensor) and example.is_cuda for example in examples)
    # Inductor chooses layouts itself, so to it a view is a reshape.
    for node in graph.graph.find_nodes(op="call_function", target=aten.view.default):
        node.target = aten.reshape.default
    graph.recompile()
    return graph


@functools.cache
def install():
    assert not torch.backends.cuda.is_built(), "The simulator needs a PyTorch that was built without CUDA."
    allow_cuda_tensors()
    libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    for key in ("CUDA", "VE"):
        libraries[0].fallback(_launch, key)
        libraries[1].impl("copy_", functools.partial(_launch, aten.copy_.default), key)  # As `torch.tensor` reaches it.
    torch.autograd.set_multithreading_enabled(False)
    stand_ins = {"Stream": Stream, "CUDAGraph": CUDAGraph, "stream": stream, "device": device}
    stand_ins |= {"current_stream": current_stream, "device_count": lambda: 2, "get_device_name": lambda _: "simulated"}
    stand_ins |= {"default_generators": (torch.default_generator,) * 2, "_lazy_init": lambda: None}
    stand_ins |= {"set_device": lambda chosen: setattr(_current, "device", _index(chosen))}
    vars(torch.cuda).update(stand_ins)
    torch._C._cuda_clearCublasWorkspaces = lambda: log.append(("workspace freed",))
    torch.Tensor.pin_memory, torch.empty = lambda tensor: _pinned(tensor.clone()), _empty
    fused_kernels.install(libraries[1])
    inductor.fused_kernels = without_fusion
    os.environ["ABELE_DEVICE"] = "cuda:1"
    return libraries


def logged(kind):
    return [entry[1:] for entry in log if entry[0] == kind]
