"""Writing a model as an ONNX file. Reading one back is in `inference.onnx_runner`."""
