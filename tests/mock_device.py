"""A mock device, `mock:0`, that computes on the CPU and enforces a GPU's restrictions.

It rejects operations that mix tensors of two devices, as CUDA does, and float64, as MPS does.
Importing this module patches torch irreversibly, so import it in a subprocess.
"""

import contextlib

import torch
from torch.utils import _pytree, backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

aten = torch.ops.aten
CROSS_DEVICE_OPERATIONS = (
    aten.copy_,
    aten.index,
    aten.index_put,
    aten.index_put_,
    aten._index_put_impl_,
)


class MockBackend(backend_registration._DummyBackendModule):
    """The device module that torch queries for autocast dtypes and RNG state."""

    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16])
    get_rng_state = staticmethod(lambda *_: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, *_: torch.set_rng_state(state))
    device = staticmethod(lambda *_: contextlib.nullcontext())


def unwrap_tensor(value):
    return value.cpu_tensor if isinstance(value, MockDeviceTensor) else value


class MockDeviceTensor(torch.Tensor):
    """A CPU tensor that reports `mock:0` as its device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        if cpu_tensor.dtype == torch.float64:
            raise TypeError("The mock device does not support float64.")
        layout = {"strides": cpu_tensor.stride(), "storage_offset": cpu_tensor.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, cpu_tensor.shape, dtype=cpu_tensor.dtype, device="mock:0", **layout
        )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    def tolist(self):
        return self.cpu_tensor.tolist()

    def new_tensor(self, values):
        return MockDeviceTensor(self.cpu_tensor.new_tensor(values))

    def __deepcopy__(self, memo):
        return MockDeviceTensor(self.cpu_tensor.clone())

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        options = dict(options or {})
        leaves = _pytree.tree_leaves((arguments, options))
        has_cpu_tensor = any(type(leaf) in CPU_TENSOR_TYPES and leaf.ndim for leaf in leaves)
        allows_mixed_devices = operation.overloadpacket is aten.copy_ or (
            operation.overloadpacket in CROSS_DEVICE_OPERATIONS and isinstance(arguments[0], cls)
        )
        if has_cpu_tensor and not allows_mixed_devices:
            raise RuntimeError(f"{operation} got tensors of two devices.")
        is_cpu_transfer = str(options.get("device")) == "cpu"
        options |= {"device": torch.device("cpu")} if "device" in options else {}
        cpu_arguments, cpu_options = _pytree.tree_map(unwrap_tensor, (arguments, options))
        result = operation(*cpu_arguments, **cpu_options)
        if torch.Tag.inplace_view in operation.tags:
            return return_and_correct_aliasing(operation, arguments, options, arguments[0])
        if arguments and result is unwrap_tensor(arguments[0]) and operation._schema.is_mutable:
            return arguments[0]
        return result if is_cpu_transfer else _pytree.tree_map_only(torch.Tensor, cls, result)


def wrap_factory(factory):
    def create_tensor(*arguments, dtype=None, memory_format=None, **_):
        format_options = {"memory_format": memory_format} if memory_format else {}
        return MockDeviceTensor(factory(*arguments, dtype=dtype, **format_options))

    return create_tensor


def copy_tensor(source, target, non_blocking=False):
    unwrap_tensor(target).copy_(unwrap_tensor(source))
    return target


CPU_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)
backend_registration._setup_privateuseone_for_python_backend("mock", MockBackend())
kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
kernels.impl("empty.memory_format", wrap_factory(torch.empty))
kernels.impl("empty_strided", wrap_factory(torch.empty_strided))
kernels.impl("arange", wrap_factory(torch.arange))
kernels.impl("_copy_from", copy_tensor)
torch.__future__.set_overwrite_module_params_on_conversion(True)
torch.autograd.set_multithreading_enabled(False)
torch.optim.Optimizer.__init__.__globals__["_get_fused_kernels_supported_devices"] = lambda: [
    "cpu",
    "mock",
]
