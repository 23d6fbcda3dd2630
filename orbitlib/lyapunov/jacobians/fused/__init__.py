"""The Triton back end: frozen ResNets in fused GPU kernels."""
