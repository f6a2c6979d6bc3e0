"""From graphs and their weights to ONNX. onnx-ir is imported only once something is exported."""

from mmproj.export.folders import export_front_end
from mmproj.export.saving import export_onnx

__all__ = ["export_front_end", "export_onnx"]
