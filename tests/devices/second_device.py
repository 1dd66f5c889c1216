"""A device beside the CPU that really computes, and refuses what a GPU would: operands that were left on the host.

Its tensors say that they are on `meta`, and keep their values in a tensor of the CPU.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

DEVICE = torch.device("meta")
aten = torch.ops.aten
TAKE_HOST_INDICES = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = cls._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.values_on_host = values
        return tensor

    def tolist(self):
        return self.values_on_host.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return _run(operation, arguments, options or {})


def _map_tensors(function, value):
    """`torch.utils._pytree` does the same, but would take most of these tests' time."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) is dict:
        return {name: _map_tensors(function, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_map_tensors(function, item) for item in value])
    return value


def _run(operation, arguments, options):
    tensors = []

    def unwrap(tensor):
        tensors.append(tensor)
        return tensor.values_on_host if isinstance(tensor, DeviceTensor) else tensor

    plain, named = _map_tensors(unwrap, (arguments, options))
    on_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    target = options.get("device")
    if not on_device and target != DEVICE:
        return operation(*arguments, **options)
    if on_device and operation is not aten.copy_.default:
        checked = [arguments[0], *arguments[2:3]] if operation in TAKE_HOST_INDICES else tensors
        assert all(isinstance(one, DeviceTensor) or not one.ndim for one in checked), (
            f"{operation} has an operand on the host"
        )
    wrappers = {id(tensor.values_on_host): tensor for tensor in tensors if isinstance(tensor, DeviceTensor)}
    result = operation(*plain, **named | ({"device": torch.device("cpu")} if target else {}))
    if (target and target != DEVICE) or (
        operation is aten.copy_.default and not isinstance(arguments[0], DeviceTensor)
    ):
        return result
    result = _map_tensors(lambda one: wrappers[id(one)] if id(one) in wrappers else DeviceTensor(one), result)
    if on_device and result is not None and (operation.is_view or operation._schema.is_mutable):
        return return_and_correct_aliasing(operation, arguments, options, result)
    return result


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        return _run(operation, arguments, options or {})


class _Constructors(TorchFunctionMode):
    """These three turn Python lists into tensors, and would drop their data on the way to `meta`."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function is torch.tensor and options.get("device") == DEVICE:
            return function(*arguments, **options | {"device": None}).to(DEVICE)
        if function is torch.Tensor.new_tensor and arguments[0].is_meta:
            return torch.tensor(arguments[1], dtype=arguments[0].dtype).to(DEVICE)
        if function is torch.Tensor.__getitem__ and arguments[0].is_meta and isinstance(arguments[1], list):
            return arguments[0][torch.tensor(arguments[1])]
        return function(*arguments, **options)


@contextmanager
def second_device():
    with _Constructors(), _Operations():
        yield DEVICE
