"""One piece of memory for a user's tensor and for ours, by torch's copy-on-write storages."""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

#: A smaller tensor is copied sooner than it is kept track of.
LARGE = 1 << 17
#: Storages that torch is known to have allocated. Once NumPy has viewed one, it looks like an array's own memory.
_allocated: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


def address(tensor: Tensor) -> int:
    """As `data_ptr`, which would give a tensor that shares memory a copy of its own."""
    return torch._C._data_address(tensor) + int(tensor.storage_offset()) * tensor.element_size()  # type: ignore[attr-defined]


def bytes_of(tensor: Tensor) -> "ctypes.Array[ctypes.c_char]":
    """The memory of a contiguous tensor on the CPU, which this keeps alive."""
    memory = (ctypes.c_char * tensor.nbytes).from_address(address(tensor))
    vars(memory)["owner"] = tensor
    return memory


def is_alone(tensor: Tensor) -> bool:
    """Whether it is large, and nothing else can tell where its memory lies: no view, NumPy array or other process."""
    return _is_whole(tensor) and _has_no_view(tensor) and tensor.untyped_storage().resizable()


def has_no_alias(tensor: Tensor) -> bool:
    """Whether it is on the CPU, and no other tensor, storage, array, graph, script or process leads to its memory."""
    if not (_is_ordinary(tensor) and tensor.is_cpu) or tensor.is_inference() or is_released(tensor):
        return False
    if tensor.untyped_storage().resizable():
        _allocated.add(tensor.untyped_storage())
    if tensor.untyped_storage() not in _allocated or tensor.is_shared() or 0 in tensor.stride():
        return False
    is_held = _holders_of_storage(tensor) > _holders_of_storage(torch.empty(1, device="cpu"))
    return tensor._use_count() == 1 and _has_no_view(tensor) and not is_held  # type: ignore[attr-defined]


def _holders_of_storage(tensor: Tensor) -> int:
    return sys.getrefcount(tensor.untyped_storage())


def _has_no_view(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) == 2  # The tensor, and that object.


def is_released(tensor: Tensor) -> bool:
    """Whether its storage has been emptied, as offloading does."""
    return _is_ordinary(tensor) and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def leave_files(tensors: Iterable[Tensor]) -> None:
    """Move those that lie in a mapped checkpoint, as after `from_pretrained`, into torch's memory, which can be shared.

    To torch such a tensor looks like a view of a NumPy array, which must stay where it is. Only the system can tell.
    """
    ordinary = (t for t in tensors if _is_ordinary(t) and t.is_cpu and not t.is_inference())
    foreign = [t for t in ordinary if not t.untyped_storage().resizable() and _has_no_view(t)]
    spans = _privately_mapped_files() if foreign else []
    for tensor in foreign:
        if any(address(tensor) in span for span in spans) and tensor.untyped_storage().nbytes() == tensor.nbytes:
            with torch.inference_mode(False):
                tensor.data = tensor.detach().clone()


def _privately_mapped_files() -> list[range]:
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        rows = map(bytes.split, maps)
        spans = [span.split(b"-") for span, access, _, _, inode, *_ in rows if access.endswith(b"p") and inode != b"0"]
        return [range(int(start, 16), int(end, 16)) for start, end in spans]
    return []


def _is_ordinary(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not (tensor.is_nested or tensor.is_quantized)
    return is_plain and tensor.layout == torch.strided


def is_large(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, and worth a `SharedMemory`."""
    return _is_ordinary(tensor) and tensor.nbytes >= LARGE


def _is_whole(tensor: Tensor) -> bool:
    if not (tensor.is_cpu and is_large(tensor)) or tensor.is_inference() or tensor.is_conj() or tensor.is_neg():
        return False
    storage = tensor.untyped_storage()
    is_whole = tensor.is_contiguous() and storage.nbytes() == tensor.nbytes
    return is_whole and not storage.is_shared() and not tensor.is_pinned()


class SharedMemory:
    """The memory of our `tensor`, which one of the user's may share. That one sees what we write. If it is written
    itself, it first gets a copy, so we never see its changes."""

    _by_address: "weakref.WeakValueDictionary[int, SharedMemory]" = weakref.WeakValueDictionary()

    def __init__(self, value: Tensor, in_place: bool) -> None:
        """Starts with this value, and if that may be done `in_place`, in this value's memory."""
        if in_place and _is_whole(value) and value.untyped_storage().resizable():
            own = value.detach()
            own.data_ptr()  # It leaves whatever it has shared before.
        else:
            own = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        # Torch never sees this one written, so it stays where it is.
        self._keeper = torch._lazy_clone(own)
        self.tensor = torch.frombuffer(bytes_of(self._keeper), dtype=own.dtype).view(own.shape).detach()
        self._address = address(self._keeper)
        self._by_address[self._address] = self
        self._note_sharer(own)
        #: Who works on it, each with the owner of the weights that it works on.
        self.holders: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()

    @classmethod
    def under(cls, tensor: Tensor) -> "SharedMemory | None":
        memory = cls._by_address.get(address(tensor)) if tensor.is_cpu and is_large(tensor) else None
        return memory if memory and memory.is_in(tensor) else None

    def _note_sharer(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._sharer: Callable[[], torch.UntypedStorage | None] = weakref.ref(storage)
        vars(storage)["resize_"] = functools.partial(_resize, self._sharer)

    def is_in(self, tensor: Tensor) -> bool:
        """Whether `tensor` is our memory, element for element."""
        ours = self.tensor
        is_alike = tensor.shape == ours.shape and tensor.dtype == ours.dtype and tensor.is_cpu
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not (tensor.is_conj() or tensor.is_neg())
        return is_alike and is_plain and tensor.is_contiguous() and address(tensor) == self._address

    def lend(self, tensor: Tensor) -> bool:
        """Give `tensor` our value by sharing our memory with it. False if that cannot be."""
        if self.is_in(tensor):
            return True
        if (tensor.shape, tensor.dtype) != (self.tensor.shape, self.tensor.dtype) or not is_alone(tensor):
            return False
        self.recall()
        with torch.inference_mode(False):
            tensor.data = torch._lazy_clone(self._keeper)
        self._note_sharer(tensor)
        return True

    def recall(self) -> None:
        """Leave whatever shares our memory with a copy."""
        if (storage := self._sharer()) is not None:
            storage.data_ptr()
        self._sharer = lambda: None


def _resize(find: Callable[[], torch.UntypedStorage | None], size: int) -> object:
    """Torch breaks a storage that is resized while it shares memory."""
    storage = find()
    assert storage is not None
    storage.data_ptr()
    return torch.UntypedStorage.resize_(storage, size)


def storage_parts(value: object) -> tuple[Tensor, torch.dtype] | None:
    """The bytes and the dtype of `value`, if it is what a pickle holds of a large tensor on the CPU."""
    if type(value) is not torch.storage.TypedStorage:
        return None
    storage = value._untyped_storage
    if storage.device.type != "cpu" or storage.nbytes() < LARGE:
        return None
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage), value.dtype


def storage_from(memory: Tensor, dtype: torch.dtype) -> object:
    return torch.storage.TypedStorage(wrap_storage=memory.untyped_storage(), dtype=dtype, _internal=True)
