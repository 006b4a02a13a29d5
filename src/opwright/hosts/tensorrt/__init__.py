"""TensorRT as a host. `opwright.tensorrt` is its public face."""
