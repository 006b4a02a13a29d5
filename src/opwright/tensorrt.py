"""Makes TensorRT plugins of ops."""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opwright.call.op import Op
    from opwright.hosts.tensorrt.plugin import Plugin

__all__ = ["register"]


def register(op: Op) -> Plugin:
    """Registers the op's plugin, and its converter if Torch-TensorRT is installed. Calling it again changes nothing.

    Raises `ValueError` for an op that TensorRT cannot express. The result's `add` puts the op in a network.
    """
    try:
        importlib.import_module("tensorrt.plugin")
    except ModuleNotFoundError as error:
        raise ImportError("this needs TensorRT: pip install 'tensorrt>=11.4'") from error
    from opwright.hosts.tensorrt.plugin import plugin_of

    plugin = plugin_of(op)
    if importlib.util.find_spec("torch_tensorrt"):
        from opwright.hosts.tensorrt import converter

        converter.register(plugin)
    return plugin
