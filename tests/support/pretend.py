"""A device that is not the CPU, on torch's PrivateUse1 backend. The CPU does its arithmetic.

Like a GPU, it refuses operators that mix devices, `.numpy()`, and host tensors in collectives. It counts the calls for
which a host would wait, and the bytes that it holds. It cannot show races, speed, or code that asks for "cuda".

`install` cannot be undone, so it belongs in a process of its own.
"""

import collections
import inspect
import traceback
import types
import weakref

import torch
import torch.distributed as dist
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from support import kernels

NAME = "pretend"
# By the line of code that caused them.
waits = collections.Counter()

_aten = torch.ops.aten
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_AUTOCAST_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
# torch drops a registration together with its library.
_libraries = {name: torch.library.Library(name, "IMPL") for name in ("_", "aten", "c10d")}
_resize_storage = torch.UntypedStorage.resize_
_storage_size = torch.UntypedStorage.size


class _Memory:
    def __init__(self):
        self.sizes = {}
        self.held = 0
        self.peak = 0

    def note(self, storage):
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self._free, id(storage))
        size = storage.on_host.nbytes()
        self.held += size - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)] = size
        self.peak = max(self.peak, self.held)

    def _free(self, key):
        self.held -= self.sizes.pop(key)

    def reset_peak(self, device=None):
        self.peak = self.held


_memory = _Memory()


def install():
    """Registers the device, and returns it."""
    _setup_privateuseone_for_python_backend(NAME, _device_module())
    _libraries["_"].fallback(_run_operator, "PrivateUse1")
    _register_special_operators()
    _register_autocast()
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
    # FSDP frees and refills the storage of a layer's weights.
    torch.UntypedStorage.resize_ = _resize
    torch.UntypedStorage.size = lambda storage: _storage_size(getattr(storage, "on_host", storage))
    return torch.device(NAME, 0)


class _Stream(torch.cpu.Stream):
    def record_event(self):
        return torch.cpu.Event()


def _device_module():
    module = types.ModuleType(f"torch.{NAME}")
    module.Stream = _Stream
    module.Event = torch.cpu.Event
    module.current_stream = lambda device=None: _Stream()
    module.stream = torch.cpu.stream
    module.synchronize = lambda device=None: _wait()
    module.is_available = module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    module.device_count = lambda: 1
    module.current_device = lambda: 0
    module.set_device = module.manual_seed_all = lambda _: None
    module.empty_cache = lambda: None
    module.device = lambda _: torch.cpu.stream(None)
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.get_rng_state = lambda device=None: torch.get_rng_state()
    module.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    module.max_memory_allocated = lambda device=None: _memory.peak
    module.reset_peak_memory_stats = _memory.reset_peak
    return module


def _resize(storage, size):
    _resize_storage(getattr(storage, "on_host", storage), size)
    if hasattr(storage, "on_host"):
        _memory.note(storage)
    return storage


def _is_ours(tensor):
    return tensor.device.type == NAME


def _map(function, value, kind=torch.Tensor):
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: _map(function, item, kind) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map(function, item, kind) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _host_view(tensor):
    """The same memory, as a tensor of the CPU."""
    if not _is_ours(tensor):
        return tensor
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(tensor.untyped_storage().on_host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _device_view(host, storage=None, tensor=None):
    """The inverse of `_host_view`. With `tensor`, that one takes the host's layout."""
    if storage is None:
        # It claims to be huge, so that torch never tries to grow it with an allocator that the device lacks.
        address = host.untyped_storage().data_ptr() or 64
        storage = torch._C._construct_storage_from_data_pointer(address, torch.device(NAME, 0), 1 << 50)
        storage.on_host = host.untyped_storage()
    _memory.note(storage)
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    layout = (host.storage_offset(), host.shape, host.stride())
    _aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, tensor, storage, *layout)
    return tensor


def _wait():
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        path = frame.f_code.co_filename
        if path != __file__ and "/torch/" not in path:
            waits[f"{'/'.join(path.split('/')[-2:])}:{line}"] += 1
            return
    waits["the backward pass"] += 1


def _check_operands(operator, args, tensors):
    takes_indices = operator.__name__.startswith(("index.", "index_put", "_index_put"))
    # A GPU takes scalars and indices from the host, and nothing else.
    for tensor in tensors[:1] if takes_indices else tensors:
        if tensor.ndim and not _is_ours(tensor):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got cpu and {NAME}")
    if takes_indices:
        if any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1]):
            _wait()
    elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
        _wait()


def _run_operator(operator, *args, **kwargs):
    tensors = []
    _map(tensors.append, (args, kwargs))
    _check_operands(operator, args, tensors)
    pairs = {id(tensor): (tensor, _host_view(tensor)) for tensor in tensors if _is_ours(tensor)}
    args, kwargs = _map(lambda tensor: pairs.get(id(tensor), (None, tensor))[1], (args, kwargs))
    # A number that torch had wrapped as a tensor arrives here as a number again.
    args = [
        torch.tensor(value, device="cpu") if isinstance(value, int | float) and str(formal.type) == "Tensor" else value
        for value, formal in zip(args, operator._schema.arguments, strict=False)
    ]
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")

    def back_on_device(result):
        for tensor, view in pairs.values():
            if result is view:
                return _device_view(result, tensor.untyped_storage(), tensor)
        for tensor, view in pairs.values():
            if result.untyped_storage() is view.untyped_storage():
                return _device_view(result, tensor.untyped_storage())
        return _device_view(result)

    return _map(back_on_device, operator(*args, **kwargs))


def _register_special_operators():
    def register(name, kernel):
        _libraries["aten"].impl(name, kernel, "PrivateUse1")

    def copy_from(source, target, non_blocking=False):
        if source.device != target.device and not non_blocking:
            _wait()
        _host_view(target).copy_(_host_view(source))
        return target

    stock_to_copy = torch.library.get_kernel("aten::_to_copy", "CPU")

    def to_copy(tensor, *, non_blocking=False, **options):
        if non_blocking and options.get("device") == torch.device("cpu"):
            # The stock kernel would ask for pinned memory.
            return _host_view(tensor).to(options.get("dtype") or tensor.dtype, copy=True)
        return stock_to_copy.call_boxed(_CPU_KEY, tensor, non_blocking=non_blocking, **options)

    def flash_forward(q, k, v, offsets, key_offsets, *_, scale=None, window_size_left=None, **__):
        if q.dtype == torch.float32 or q.shape[-1] != v.shape[-1] or q.shape[-1] > 256:
            raise RuntimeError("FlashAttention takes 16 bits, and one head size of at most 256")
        q, k, v, offsets, key_offsets = map(_host_view, (q, k, v, offsets, key_offsets))
        output = kernels.varlen(q, k, v, offsets[1:].long(), key_offsets[1:].long(), scale, window_size_left)
        statistics = torch.zeros(q.shape[1], len(q))
        return _map(_device_view, (output.contiguous(), statistics, *(torch.zeros(0) for _ in range(3))))

    def flash_backward(upstream, q, k, v, output, statistics, offsets, key_offsets, *_, **options):
        upstream, q, k, v, offsets, key_offsets = map(_host_view, (upstream, q, k, v, offsets, key_offsets))
        visible = kernels.visible(offsets[1:].long(), key_offsets[1:].long(), options["window_size_left"])
        return _map(_device_view, kernels.gradients(upstream, q, k, v, visible, options["scale"]))

    def convolution(*args):
        return _run_operator(_aten.convolution.default, *args)

    def convolution_backward(upstream, images, weight, *options):
        return _run_operator(_aten.convolution_backward.default, upstream, images, weight, weight.shape[:1], *options)

    register("convolution_overrideable", convolution)
    register("convolution_backward_overrideable", convolution_backward)
    register("_copy_from", copy_from)
    register("_to_copy", to_copy)
    register("_flash_attention_forward", flash_forward)
    register("_flash_attention_backward", flash_backward)
    register("record_stream", lambda tensor, stream: None)
    # As between the CPU and CUDA, `parameter.data` may be given a tensor of the device.
    register("_has_compatible_shallow_copy_type", lambda one, other: True)
    # These touch no data, and so also work on a storage that FSDP has freed.
    for view in (_aten.as_strided.default, _aten.view.default, _aten._reshape_alias.default):
        register(view, lambda *args, view=view: view.redispatch(_CPU_KEY, *args))


def _register_autocast():
    """CUDA's rules, for the operators that language models use."""
    in_16_bits = ["linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d"]
    in_16_bits += ["conv2d", "conv3d", "scaled_dot_product_attention"]
    in_fp32 = ["pow.Tensor_Scalar", "rsqrt", "exp", "log", "softplus", "layer_norm", "cumsum"]
    in_fp32 += ["softmax.int", "log_softmax.int"]

    def casting(name):
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(_aten, packet), overload or "default")

        def kernel(*args, **kwargs):
            dtype = torch.float32 if name in in_fp32 else torch.get_autocast_dtype(NAME)
            with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEY):
                args = _map(lambda x: x.to(dtype) if _is_ours(x) and x.is_floating_point() else x, args)
                return operator(*args, **kwargs)

        return kernel

    _libraries["_"].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in in_16_bits + in_fp32:
        _libraries["aten"].impl(name, casting(name), "AutocastPrivateUse1")


def init_process_group(**options):
    """gloo carries the device's tensors. As with NCCL, the group has no backend for the host's."""
    dist.init_process_group(f"{NAME}:gloo", **options)

    def host_group(boxed):
        if "ProcessGroup" not in boxed._type().name():
            return boxed
        group = dist.ProcessGroup.unbox(boxed)
        twin = dist.ProcessGroup(group.rank(), group.size())
        twin._register_backend(torch.device("cpu"), twin.BackendType.GLOO, group._get_backend(torch.device(NAME)))
        return twin.boxed()

    def on_host(operator):
        def collective(*args, **kwargs):
            result = operator(*_map(host_group, _map(_host_view, args), torch.ScriptObject), **kwargs)
            work = result[-1] if isinstance(result, tuple) else result
            dist.Work.unbox(work).wait()
            return (args[0], work) if isinstance(result, tuple) else work

        return collective

    names = ["allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_", "alltoall_base_"]
    names += ["barrier", "allgather_into_tensor_coalesced_", "reduce_scatter_tensor_coalesced_"]
    for name in names:
        kernel = on_host(getattr(torch.ops.c10d, name).default)
        _libraries["c10d"].impl(name, kernel, "PrivateUse1", allow_override=True)


def tell_deepspeed():
    """DeepSpeed's modules already hold its accelerator for CPUs, so that object is changed in place."""
    import deepspeed

    accelerator = deepspeed.get_accelerator()
    device = torch.device(NAME, 0)

    def constructor(dtype):
        return staticmethod(lambda values: torch.tensor(values, dtype=dtype, device=device))

    class Pretend(type(accelerator)):
        ByteTensor = constructor(torch.uint8)
        FloatTensor = constructor(torch.float32)

        def device_name(self, device_index=None):
            return NAME if device_index is None else str(device)

        def current_device_name(self):
            return str(device)

        def device(self, device_index=None):
            return device

        def on_accelerator(self, tensor):
            return _is_ours(tensor)

        def is_fp16_supported(self):
            return True

        current_device = current_device_name
        is_bf16_supported = is_fp16_supported

    accelerator.__class__ = Pretend
