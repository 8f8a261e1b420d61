"""Other people's extension projects, which know nothing of kiln."""

HIP = {
    "pyproject.toml": """
        [build-system]
        requires = ["scikit-build-core"]
        build-backend = "scikit_build_core.build"
        [project]
        name = "fast-scale"
        version = "0.3"
        dependencies = ["six>=1.16", "colorama; sys_platform == 'win32'"]
        """,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.25)
        project(scale LANGUAGES CXX HIP)
        add_library(scale SHARED scale.hip)
        install(TARGETS scale DESTINATION fast_scale)
        """,
    "scale.hip": """
        #include <hip/hip_runtime.h>
        __global__ void scale(float *x) { x[threadIdx.x] *= 2; }
        extern "C" int launch(float *x) { scale<<<1, 64>>>(x); return hipGetLastError(); }
        """,
    "fast_scale/__init__.py": """
        import ctypes, pathlib, six
        launch = ctypes.CDLL(pathlib.Path(__file__).with_name("libscale.so")).launch
        """,
    "tests/test_it.py": """
        import fast_scale
        def test_it_is_the_installed_one():
            assert "site-packages" in fast_scale.__file__
        """,
}
CUDA = {
    "pyproject.toml": HIP["pyproject.toml"],
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.25)
        project(scale LANGUAGES CXX CUDA)
        add_library(scale SHARED scale.cu)
        set_target_properties(scale PROPERTIES CUDA_RUNTIME_LIBRARY Shared)
        install(TARGETS scale DESTINATION fast_scale)
        """,
    "scale.cu": """
        __global__ void scale(float *x) { x[threadIdx.x] *= 2; }
        extern "C" int launch(float *x) { scale<<<1, 64>>>(x); return cudaGetLastError(); }
        """,
    "fast_scale/__init__.py": HIP["fast_scale/__init__.py"],
}
TORCH = {
    "setup.py": """
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension
        setup(
            name="torch-scale",
            version="1.0",
            packages=["torch_scale"],
            install_requires=["torch"],
            ext_modules=[CUDAExtension("torch_scale._C", ["scale.cu"])],
            cmdclass={"build_ext": BuildExtension},
        )
        """,
    "scale.cu": """
        #include <Python.h>
        #include <c10/cuda/CUDAStream.h>
        __global__ void scale(float *x) { x[threadIdx.x] *= 2; }
        void launch(float *x) { scale<<<1, 64, 0, c10::cuda::getCurrentCUDAStream()>>>(x); }
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
        PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
        """,
    "torch_scale/__init__.py": "import torch\nfrom . import _C\n",
}
RUST = {
    "pyproject.toml": """
        [build-system]
        requires = ["maturin>=1,<2"]
        build-backend = "maturin"
        [project]
        name = "digits"
        version = "1.0"
        [tool.maturin]
        bindings = "bin"
        """,
    "Cargo.toml": """
        [package]
        name = "digits"
        version = "1.0.0"
        edition = "2021"
        [dependencies]
        itoa = "=1.0.15"
        """,
    "src/main.rs": 'fn main() { println!("{}", itoa::Buffer::new().format(42)); }',
}
