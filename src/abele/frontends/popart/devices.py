"""Virtual IPUs. They are counted, acquired and released like real ones; every session runs on `ABELE_DEVICE`."""

import random
import threading
import time
import weakref
from collections.abc import Mapping
from typing import Any

from abele.frontends.popart.errors import popart_exception, poplar_exception
from abele.sdk.fates import nearest
from abele.sdk.popart_enums import DeviceConnectionType, DeviceSelectionCriterion, DeviceType, SyncPattern

#: Each process has this many virtual IPUs to itself.
IPU_COUNT = 64
_HARDWARE_TILES, _SIMULATED_TILES = 1472, 4
#: The IPUs of each device, by id: all single ones, then all pairs, and so on.
_LAYOUT = [
    range(first, first + size)
    for size in (1 << power for power in range(IPU_COUNT.bit_length()))
    for first in range(0, IPU_COUNT, size)
]
_holders: "weakref.WeakValueDictionary[int, DeviceInfo]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


class DeviceInfo:
    """A device to create sessions on. As a context manager it detaches on exit."""

    numWorkerContexts = 6

    def __init__(
        self,
        type: DeviceType,
        numIpus: int = 1,
        tiles: int = _SIMULATED_TILES,
        version: str = "ipu2",
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        id: int = 0,
    ) -> None:
        self.type, self.connectionType, self.id, self.numIpus = type, connectionType, id, numIpus
        self.tilesPerIPU = self.tilesPerIpu = tiles
        self.version = self.ipuVersion = version
        self.driverIds = list(_LAYOUT[id]) if type == DeviceType.Ipu else [0]
        self.isAttached = False
        self._timeout = DeviceManager._timeout

    def _is_free(self) -> bool:
        return self.type != DeviceType.Ipu or all(_holders.get(ipu, self) is self for ipu in self.driverIds)

    def attach(self) -> bool:
        """Take this device's virtual IPUs. False if another device holds one."""
        if self.type == DeviceType.OfflineIpu:
            raise popart_exception("Cannot attach to offline device")
        with _lock:
            self.isAttached = self._is_free()
            if self.isAttached and self.type == DeviceType.Ipu:
                _holders.update(dict.fromkeys(self.driverIds, self))
        return self.isAttached

    def tryAttachUntilTimeout(self) -> bool:
        """Keep trying to attach, for as long as `setOnDemandAttachTimeout` allows."""
        deadline = time.monotonic() + self._timeout
        while not self.attach() and time.monotonic() < deadline:
            time.sleep(0.1)
        return self.isAttached

    def detach(self) -> None:
        """Free this device's virtual IPUs."""
        with _lock:
            for ipu in self.driverIds:
                if _holders.get(ipu) is self:
                    del _holders[ipu]
            self.isAttached = False

    def _attach_on_demand(self) -> bool:
        """Attach for a run. Virtual IPUs are alike, so a device that has not attached yet may move to free ones."""
        if not self.isAttached and not self._is_free():
            for other in DeviceManager().enumerateDevices(numIpus=self.numIpus):
                if other._is_free():
                    self.id, self.driverIds = other.id, other.driverIds
                    break
        return self.isAttached or self.tryAttachUntilTimeout()

    def __enter__(self) -> "DeviceInfo":
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        return f"<virtual {self.type} device {self.id} with {self.numIpus} IPUs>"


def _host_device(kind: DeviceType, options: Mapping[str, int | str], *more_keys: str) -> DeviceInfo:
    keys = ["numIPUs", "tilesPerIPU", "ipuVersion", *more_keys]
    for key in options.keys() - keys:
        raise popart_exception(f"Invalid option `{key}' for device type {kind}.{nearest(key, keys)} It takes {keys}.")
    offline = kind == DeviceType.OfflineIpu
    return DeviceInfo(
        kind,
        int(options.get("numIPUs", 1)),
        int(options.get("tilesPerIPU") or (_HARDWARE_TILES if offline else _SIMULATED_TILES)),
        str(options.get("ipuVersion", "ipu2")),
        DeviceConnectionType.Never if offline else DeviceConnectionType.Always,
    )


def _refuse_never(connection: DeviceConnectionType) -> None:
    if connection == DeviceConnectionType.Never:
        raise popart_exception(
            "Trying to acquire a hardware device when connectionType is DeviceConnectionType::Never. "
            "To compile without running, use createOfflineIPUDevice."
        )


class DeviceManager:
    """Hands out devices. All instances share one set of virtual IPUs."""

    _timeout = 0

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """For how many seconds the devices that are made from now on wait for their IPUs."""
        DeviceManager._timeout = attachTimeout

    def createCpuDevice(self) -> DeviceInfo:
        """A device that holds no virtual IPU."""
        return DeviceInfo(DeviceType.Cpu, tiles=1, version="<cpu>")

    def createIpuModelDevice(self, options: Mapping[str, int | str]) -> DeviceInfo:
        """A device of `options["numIPUs"]` IPUs, which holds none of the virtual ones."""
        return _host_device(DeviceType.IpuModel, options, "compileIPUCode")

    def createSimDevice(self, options: Mapping[str, int | str]) -> DeviceInfo:
        """As `createIpuModelDevice`."""
        return _host_device(DeviceType.Sim, options)

    def createOfflineIPUDevice(self, opts: Mapping[str, int | str]) -> DeviceInfo:
        """A device on which a session can compile and save, but not run."""
        return _host_device(DeviceType.OfflineIpu, opts, "syncPattern", "gatewayMode")

    def createOfflineIpuFromDeviceInfo(self, deviceInfo: DeviceInfo) -> DeviceInfo:
        return self.createOfflineIPUDevice(
            {"numIPUs": deviceInfo.numIpus, "tilesPerIPU": deviceInfo.tilesPerIPU, "ipuVersion": deviceInfo.ipuVersion}
        )

    def createOfflineIpuFromSystemString(self, system: str, numIpus: int) -> DeviceInfo:
        return self.createOfflineIPUDevice({"numIPUs": numIpus, "ipuVersion": system})

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        """Every device with this many virtual IPUs, free or not."""
        return [
            DeviceInfo(DeviceType.Ipu, numIpus, tilesPerIPU or _HARDWARE_TILES, connectionType=connectionType, id=id)
            for id, ipus in enumerate(_LAYOUT)
            if len(ipus) == numIpus and deviceType == DeviceType.Ipu
        ]

    def tryAcquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo | None:
        """A free device, or `None`. `numIpus` is a power of two."""
        if numIpus > 0 and numIpus & (numIpus - 1):
            raise popart_exception(
                f"You have attempted to acquire {numIpus} IPUs. The number of IPUs requested must be a power of two"
            )
        _refuse_never(connectionType)
        devices = self.enumerateDevices(pattern, numIpus, DeviceType.Ipu, connectionType, tilesPerIpu)
        if selectionCriterion == DeviceSelectionCriterion.Random:
            random.Random().shuffle(devices)
        later = connectionType == DeviceConnectionType.OnDemand
        return next((device for device in devices if later or device.attach()), None)

    def acquireAvailableDevice(self, numIpus: int = 1, *args: Any, **kwargs: Any) -> DeviceInfo:
        """As `tryAcquireAvailableDevice`, but raises if there is no free device."""
        if device := self.tryAcquireAvailableDevice(numIpus, *args, **kwargs):
            return device
        raise popart_exception(
            f"Failed to acquire device with {numIpus} IPUs. Ensure that there are sufficient IPUs available: "
            f"a process has {IPU_COUNT} virtual ones, and {len(_holders)} are attached."
        )

    def tryAcquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo | None:
        """The device with this id, or `None` if it is in use."""
        _refuse_never(connectionType)
        if not 0 <= id < len(_LAYOUT):
            raise poplar_exception(f"No such device set id: '{id}'. The ids are 0 to {len(_LAYOUT) - 1}.")
        device = DeviceInfo(DeviceType.Ipu, len(_LAYOUT[id]), _HARDWARE_TILES, connectionType=connectionType, id=id)
        return device if connectionType == DeviceConnectionType.OnDemand or device.attach() else None

    def acquireDeviceById(self, id: int, *args: Any, **kwargs: Any) -> DeviceInfo:
        """As `tryAcquireDeviceById`, but raises if the device is in use."""
        if device := self.tryAcquireDeviceById(id, *args, **kwargs):
            return device
        raise popart_exception(f"Failed to acquire device with id '{id}'. Detach the device that holds its IPUs.")


def syncPatternToString(pattern: SyncPattern) -> str:
    """The spelling of a pattern that `syncPatternFromString` reads."""
    return str(pattern)


def syncPatternFromString(text: str) -> SyncPattern:
    """The pattern that is spelt like "full" or "singlePipeline"."""
    patterns = {str(pattern): pattern for pattern in SyncPattern}
    if text not in patterns:
        raise popart_exception(f"Unknown syncPattern setting: {text}. Use one of {list(patterns)}.")
    return patterns[text]
