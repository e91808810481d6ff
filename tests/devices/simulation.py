"""A second device that computes on the CPU, refuses mixed devices, and counts its traffic.

It finds misplaced tensors and waits, and runs out of memory as a card does. It says nothing of
CUDA's kernels, their scratch memory or their speed. Setting it up changes the process for good, so
the tests that use it run in a process of their own.
"""

import gc
import threading
import weakref
from contextlib import contextmanager
from typing import ClassVar
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
DEVICE, CPU, aten = torch.device("simulated", 0), torch.device("cpu"), torch.ops.aten
# As on CUDA, these take indices or a source from the host.
_MIXING = {aten.copy_, aten.index, aten.index_put_, aten._index_put_impl_}
# These return a number, or a tensor whose size depends on the values, so the host must wait.
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.bincount}
_WAITING |= {aten._unique, aten._unique2, aten.unique_dim, aten.unique_consecutive}


class Card:
    """The device's memory: `live` counts the bytes of all tensors on it, and `peak` their most.

    `claimed` is the size that the driver reports, if that is not the true `capacity`. With a
    `fault`, every operation raises that message.
    """

    capacity, claimed, fault, live, peak = 0, None, None, 0, 0
    _storages: ClassVar = weakref.WeakSet()

    @classmethod
    def reset(cls, capacity=2_500_000_000, claimed=None, fault=None):
        """Leave `capacity` bytes free, beside the tensors that are still alive."""
        gc.collect()
        cls.capacity, cls.claimed, cls.fault = cls.live + capacity, claimed, fault
        cls.peak = cls.live

    @classmethod
    def allocate(cls, storage):
        if storage in cls._storages:
            return
        if cls.live + storage.nbytes() > cls.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried {storage.nbytes()} bytes.")
        cls._storages.add(storage)
        weakref.finalize(storage, cls._free, storage.nbytes())
        cls.live += storage.nbytes()
        cls.peak = max(cls.peak, cls.live)

    @classmethod
    def _free(cls, size):
        cls.live -= size

    @classmethod
    def free_and_total(cls, _device):
        return (cls.claimed or cls.capacity) - cls.live, cls.capacity


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        with torch.inference_mode(False):
            return cls._make_wrapper_subclass(
                cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
            )

    def __init__(self, held):
        self.held = held
        Card.allocate(held.untyped_storage())

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return Simulation.run(function, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.held})"


class Simulation(TorchDispatchMode):
    waits = uploads = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return self.run(function, args, kwargs or {})

    @classmethod
    def run(cls, function, args, kwargs):
        if function.overloadpacket is aten.to:  # Inference mode leaves this one whole.
            with cls():
                return function.decompose(*args, **kwargs)
        tensors = [
            tensor for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, torch.Tensor)
        ]
        placed = [tensor for tensor in tensors if isinstance(tensor, OnDevice)]
        target, name = kwargs.get("device") or (DEVICE if placed else CPU), function.overloadpacket
        if not placed and target.type != DEVICE.type:
            return function(*args, **kwargs)
        if Card.fault:
            raise torch.AcceleratorError(Card.fault)
        strays = [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim]
        to_host = name is aten.copy_ and args[0].is_cpu
        if placed and strays and not (to_host or (name in _MIXING and not args[0].is_cpu)):
            raise RuntimeError(f"{function} has tensors on two devices.")
        if name is not aten.copy_ and name in _MIXING and args[1:] and not _all_fit(name, args):
            raise RuntimeError(f"{function} has its values on another device.")
        cls.waits += to_host or target == CPU or _waits(name, args, kwargs)
        cls.uploads += bool(strays) and not to_host
        owners = {id(tensor.held): tensor for tensor in placed} | {
            id(tensor): tensor for tensor in strays
        }
        args, kwargs = tree_map_only(OnDevice, lambda tensor: tensor.held, (args, kwargs))
        result = function(*args, **kwargs | ({"device": CPU} if "device" in kwargs else {}))
        if target == CPU:
            return result

        def place(value):
            if not isinstance(value, torch.Tensor):
                return value
            # What an operation changed in place is returned as itself.
            changed = function._schema.is_mutable and id(value) in owners
            return owners[id(value)] if changed else OnDevice(value)

        return tree_map(place, result)


def _all_fit(name, args):
    return name is aten.index or not (args[2].is_cpu and args[2].ndim)


def _waits(name, args, kwargs):
    if name is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    if name is aten.segment_reduce:
        return not kwargs.get("unsafe")
    if name in _MIXING and name is not aten.copy_:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return name in _WAITING


class _FromLists(TorchFunctionMode):
    """These two make a tensor on a device without passing through the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        return function(*args, **kwargs)


@contextmanager
def simulating():
    """Make the device stand for `cuda`, in this thread and in those that it starts."""

    def run(thread, usual=threading.Thread.run):
        with Simulation(), _FromLists():
            usual(thread)

    Card.reset()
    with (
        patch("textclf_torch._core.device._gpu", lambda _: DEVICE),
        patch("torch.cuda.mem_get_info", Card.free_and_total),
        patch("torch.cuda.memory_reserved", lambda _: Card.live),
        patch("torch.cuda.memory_allocated", lambda _: Card.live),
        patch.object(threading.Thread, "run", run),
        Simulation(),
        _FromLists(),
    ):
        yield
