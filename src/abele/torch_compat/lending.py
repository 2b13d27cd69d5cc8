"""One piece of memory for a user's tensor and for ours, by torch's copy-on-write storages."""

import contextlib
import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

#: A smaller tensor is copied sooner than it is kept track of.
LARGE = 1 << 17
#: A storage that cannot be resized may be a view of another library's memory, unless it is a file's.
_FROM_FILES: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


def address(tensor: Tensor) -> int:
    """As `data_ptr`, which would give a tensor that shares memory a copy of its own."""
    return torch._C._data_address(tensor) + int(tensor.storage_offset()) * tensor.element_size()  # type: ignore[attr-defined]


def bytes_of(tensor: Tensor) -> Any:
    """The memory of a contiguous tensor on the CPU, which this keeps alive."""
    memory: Any = (ctypes.c_char * tensor.nbytes).from_address(address(tensor))
    memory.owner = tensor
    return memory


def is_alone(tensor: Tensor) -> bool:
    """Whether it is large, and nothing else can tell where its memory lies: no view, NumPy array or other process."""
    if not _is_whole(tensor):
        return False
    storage = tensor.untyped_storage()
    if torch._C._storage_Use_Count(storage._cdata) != 2:  # The tensor, and this object.
        return False
    if not storage.resizable() and storage not in _FROM_FILES:
        _FROM_FILES[storage] = _is_in_private_map(address(tensor))
    return storage.resizable() or _FROM_FILES[storage]


def _is_in_private_map(at: int) -> bool:
    """Whether it lies in a private mapping of a file, as the weights that transformers loads do."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for span, access, _, _, inode, *_ in map(bytes.split, maps):
            start, end = (int(number, 16) for number in span.split(b"-"))
            if start <= at < end:
                return access.endswith(b"p") and inode != b"0"
    return False


def is_large(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, and worth a `Loan`."""
    is_ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and not (tensor.is_nested or tensor.is_quantized)
    return is_ordinary and tensor.layout == torch.strided and tensor.nbytes >= LARGE


def _is_whole(tensor: Tensor) -> bool:
    if not (tensor.is_cpu and is_large(tensor)) or tensor.is_inference() or tensor.is_conj() or tensor.is_neg():
        return False
    storage = tensor.untyped_storage()
    is_whole = tensor.is_contiguous() and storage.nbytes() == tensor.nbytes
    return is_whole and not storage.is_shared() and not tensor.is_pinned()


class Loan:
    """Our `tensor`, whose memory one of the user's may share. That one sees what we write. If it is written itself,
    it first gets a copy, so we never see its changes."""

    def __init__(self, value: Tensor, borrow: bool) -> None:
        """Starts with this value, and if it may `borrow`, in this value's memory unless that is shared already."""
        borrow = borrow and _is_whole(value) and value.untyped_storage().resizable()
        borrow = borrow and not torch._C._is_cow_tensor(value)  # type: ignore[attr-defined]
        own = value.detach() if borrow else value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        # Torch never sees this one written, so it stays where it is.
        self._keeper = torch._lazy_clone(own)
        self.tensor = torch.frombuffer(bytes_of(self._keeper), dtype=own.dtype).view(own.shape).detach()
        self._address = address(self._keeper)
        self._sharer: Callable[[], Any] = weakref.ref(own.untyped_storage())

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
        self._sharer = weakref.ref(tensor.untyped_storage())
        return True

    def recall(self) -> None:
        """Leave whatever shares our memory with a copy."""
        if (storage := self._sharer()) is not None:
            storage.data_ptr()
        self._sharer = lambda: None


def storage_parts(value: Any) -> tuple[Tensor, torch.dtype] | None:
    """The bytes and the dtype of `value`, if it is what a pickle holds of a large tensor on the CPU."""
    if type(value) is not torch.storage.TypedStorage:
        return None
    storage = value._untyped_storage
    if storage.device.type != "cpu" or storage.nbytes() < LARGE:
        return None
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage), value.dtype


def storage_from(memory: Tensor, dtype: torch.dtype) -> Any:
    return torch.storage.TypedStorage(wrap_storage=memory.untyped_storage(), dtype=dtype, _internal=True)
