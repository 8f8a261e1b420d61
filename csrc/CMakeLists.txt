cmake_minimum_required(VERSION 3.25)
project(ember LANGUAGES CXX)

set(EMBER_BACKEND cpu CACHE STRING "cpu, or the GPU back end to build beside it: cuda or rocm")
if(NOT EMBER_BACKEND MATCHES "^(cpu|cuda|rocm)$")
  message(FATAL_ERROR "EMBER_BACKEND is \"${EMBER_BACKEND}\". Set it to cpu, cuda or rocm.")
endif()

set(CMAKE_SKIP_RPATH ON)
set(kernels rms_norm silu_and_mul rotary write_kv paged_attention)

# Builds libember_<backend>.so from the kernels and the info file of one folder.
function(ember_library backend language folder extension)
  list(TRANSFORM kernels REPLACE ".+" "${folder}/\\0.${extension}" OUTPUT_VARIABLE sources)
  set_source_files_properties(${sources} PROPERTIES LANGUAGE ${language})
  add_library(ember_${backend} SHARED ${sources} ${folder}/info.cpp)
  target_include_directories(ember_${backend} PRIVATE .)
  set_target_properties(ember_${backend} PROPERTIES
    ${language}_STANDARD 17
    ${language}_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON)
  # A build id would hash the names of nvcc's temporary files, which differ from run to run.
  # The static CUDA runtime stays private, so that it cannot meet the one that torch loads.
  target_link_options(ember_${backend} PRIVATE LINKER:--build-id=none LINKER:--exclude-libs,ALL)
  install(TARGETS ember_${backend} LIBRARY DESTINATION ember/lib)
endfunction()

find_package(OpenMP REQUIRED COMPONENTS CXX)
ember_library(cpu CXX cpu cpp)
target_link_libraries(ember_cpu PRIVATE OpenMP::OpenMP_CXX)
# GCC vectorises a conditional on floats only if it may assume that they do not trap.
target_compile_options(ember_cpu PRIVATE -Wall -Wextra -fno-math-errno -fno-trapping-math)
set_source_files_properties(cpu/info.cpp PROPERTIES
  COMPILE_DEFINITIONS "EMBER_VARIANT=\"${EMBER_BACKEND}\"")

if(EMBER_BACKEND STREQUAL cuda)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  ember_library(cuda CUDA gpu cu)
  foreach(arch IN LISTS CMAKE_CUDA_ARCHITECTURES)
    if(NOT arch MATCHES "^([0-9]+[af]?)(-real|-virtual)?$")
      message(FATAL_ERROR "\"${arch}\" names no one GPU. Set CUDAARCHS to a list: 80-real;90-real")
    endif()
    if(NOT "${CMAKE_MATCH_2}" STREQUAL "-virtual")
      list(APPEND targets sm_${CMAKE_MATCH_1})
    endif()
    if(NOT "${CMAKE_MATCH_2}" STREQUAL "-real")
      list(APPEND targets compute_${CMAKE_MATCH_1})
    endif()
  endforeach()
elseif(EMBER_BACKEND STREQUAL rocm)
  if(NOT CMAKE_HIP_ARCHITECTURES)
    message(FATAL_ERROR "No GPU is named. Set CMAKE_HIP_ARCHITECTURES to a list: gfx90a;gfx942")
  endif()
  enable_language(HIP)
  ember_library(rocm HIP gpu cu)
  # Clang's default compilation-unit id is a hash of the source's absolute path.
  # From 18 on, clang defines a symbol that is named after it, so files without one cannot be linked.
  if(CMAKE_HIP_COMPILER_VERSION VERSION_LESS 18)
    target_compile_options(ember_rocm PRIVATE $<$<COMPILE_LANGUAGE:HIP>:-fuse-cuid=none>)
  endif()
  target_compile_options(ember_rocm PRIVATE -Wall -Wextra)
  set(targets ${CMAKE_HIP_ARCHITECTURES})
endif()

list(JOIN targets " " targets)
set_source_files_properties(gpu/info.cpp PROPERTIES
  COMPILE_DEFINITIONS "EMBER_TARGETS=\"${targets}\"")
