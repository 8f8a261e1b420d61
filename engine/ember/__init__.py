"""A small inference engine for Llama models, with its own CPU, CUDA and HIP kernels."""
