"""A pretend GPU: a CPU's values under CUDA's rules, with graphs that replay what they captured.

It catches a tensor on the wrong device, a wait for the host inside a capture, and a graph that reads stale inputs.
"""

import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pretend_kernels
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_GPU = torch.device("cuda", 0)
_FREE_BYTES = 2**27
_UNTOUCHED = ("__set__", "_parse_to", "_has_compatible_shallow_copy_type", "device", "backward")
_READ_BY_HOST = ("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero")
_INDEXING = ("__getitem__", "__setitem__", "index_put", "index_put_")
_MAY_MIX = ("copy_", "_foreach_copy_", "expand_as", "view_as", "_fused_adamw_", "_foreach_add_")
_capture = threading.local()


def _tensors(*nested):
    return [each for each in tree_leaves(nested) if isinstance(each, torch.Tensor)]


def _is_there(tensor):
    """Kept with the storage, so that views agree."""
    try:
        return getattr(tensor.untyped_storage(), "is_on_gpu", False)
    except NotImplementedError:  # under vmap
        return False


def _put_there(result, but=()):
    shared = {id(each.untyped_storage()) for each in but}
    for tensor in _tensors(result):
        if id(tensor.untyped_storage()) not in shared:
            tensor.untyped_storage().is_on_gpu = True
    return result


def _names_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _wait_for_host(cause):
    assert getattr(_capture, "calls", None) is None, f"{cause} waits for the host inside a capture"


def _recorded(function, *args, **keywords):
    result = function(*args, **keywords)
    if (calls := getattr(_capture, "calls", None)) is not None:
        calls.append((function, args, keywords, result))
    return result


def _moved(name, tensor, *args, copy=False, **keywords):
    there, dtype = {"cpu": False, "cuda": True}.get(name, _is_there(tensor)), None
    if args and isinstance(args[0], torch.Tensor):
        there, dtype = _is_there(args[0]), args[0].dtype
    elif name in ("to", "as_tensor") and (args or keywords):
        args = [_GPU if type(each) is int else each for each in args]
        device, dtype, *_ = torch._C._nn._parse_to(*args, **keywords)
        if device and device.type == "meta":
            return tensor.to(device, dtype)
        there = _names_gpu(device) if device else there
    if crosses := there != _is_there(tensor):
        _wait_for_host("a copy")
    result = _recorded(lambda given: given.to(dtype or given.dtype, copy=copy or crosses), tensor)
    return _put_there(result) if there else result


class _Rules(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), keywords=None):
        name, keywords = getattr(function, "__name__", ""), keywords or {}
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            pretended = {"device": _GPU, "is_cuda": True, "is_cpu": False}
            if attribute in pretended and _is_there(args[0]):
                return pretended[attribute]
            return _put_there(function(*args)) if attribute == "grad" and _is_there(args[0]) else function(*args)
        if name in _UNTOUCHED:
            return _GPU if name == "device" and args == (0,) else function(*args, **keywords)
        if name == "pin_memory":
            assert not _is_there(args[0]), "only the host's memory can be pinned"
            return args[0].clone()
        if name in ("to", "cpu", "cuda", "type_as", "as_tensor") and isinstance(args[0], torch.Tensor):
            return _moved(name, *args, **keywords)
        if (device := keywords.get("device")) is not None:
            if not _names_gpu(device):
                return function(*args, **keywords)
            if name in ("tensor", "as_tensor"):
                _wait_for_host(name)
            return _put_there(_recorded(function, *args, **keywords | {"device": "cpu"}))
        given = _tensors(args, keywords)
        if not any(map(_is_there, given)):
            return function(*args, **keywords)
        _check(name, args, given)
        return _put_there(_recorded(function, *args, **keywords), but=given)


def _check(name, args, given):
    assert name not in ("numpy", "__array__"), "NumPy cannot read a GPU's tensor"
    on_host = [tensor for tensor in given if tensor.ndim and not _is_there(tensor)]
    if name in _READ_BY_HOST or on_host:
        _wait_for_host(name)
    if name in _INDEXING:  # the host may index the GPU, but not the other way round
        indices = _tensors(args[1])
        assert _is_there(args[0]) or not any(each.ndim and _is_there(each) for each in indices), "a GPU's index"
        assert not (indices and any(each.ndim and not _is_there(each) for each in _tensors(args[2:]))), "host values"
    else:
        assert name in _MAY_MIX or not on_host, f"{name} got tensors on two devices"


class _Graph:
    @contextmanager
    def capture(self, *_):
        _capture.calls = self._calls = []
        try:
            yield
        finally:
            _capture.calls = None

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for function, args, keywords, result in self._calls:
                for old, new in zip(_tensors(result), _tensors(function(*args, **keywords)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def _launch(kernel, grid, *inputs, **_):
    name = kernel.fn.__name__
    with torch._C.DisableTorchFunction():
        assert all(_is_there(each) and each.is_contiguous() for each in _tensors(inputs)), f"{name} got a bad pointer"
        _recorded(getattr(pretend_kernels, name), grid, *inputs)


def _returning(value):
    return lambda *_, **__: value


def _for_the_cpu(function):
    return lambda _=None, *args, device_type=None, **keywords: function("cpu", *args, **keywords)


@contextmanager
def pretend_gpu(monkeypatch):
    nothing = _returning(None)
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (9, 0),
        "mem_get_info": (_FREE_BYTES, _FREE_BYTES),
        "get_device_properties": SimpleNamespace(major=9, minor=0, memory_clock_rate=2e6, memory_bus_width=5120),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "device": nullcontext(),
        "Event": SimpleNamespace(record=nothing, synchronize=nothing),
        **dict.fromkeys(("set_device", "set_rng_state", "empty_cache", "synchronize", "graph_pool_handle", "Stream")),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, _returning(answer))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", _Graph)
    monkeypatch.setattr(torch.cuda, "graph", _Graph.capture)
    monkeypatch.setattr(
        torch.accelerator, "current_stream", _returning(SimpleNamespace(is_capturing=_returning(False)))
    )
    for name in ("autocast", "is_autocast_enabled", "get_autocast_dtype"):  # it is the CPU that has to cast
        monkeypatch.setattr(torch, name, _for_the_cpu(getattr(torch, name)))
    for module in ("cache", "kernels"):
        monkeypatch.setattr(f"tvc.engine.cuda.{module}.launch", _launch)
    run = threading.Thread.run

    def run_under_the_rules(thread):
        with _Rules():
            run(thread)

    monkeypatch.setattr(threading.Thread, "run", run_under_the_rules)
    with _Rules():
        yield
