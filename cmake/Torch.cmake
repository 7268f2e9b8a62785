# libtorch from the torch wheel. Defines torch::cpu and, if the wheel is a CUDA build, torch::cuda.
# The wheel's own TorchConfig.cmake is not used: it demands nvcc, and links CUDA into everything.
if(NOT SHARDFIT_PYTHON)
  find_program(SHARDFIT_PYTHON python3 HINTS "${PROJECT_SOURCE_DIR}/.venv/bin" REQUIRED
               DOC "The Python whose torch wheel provides libtorch")
endif()
execute_process(
  COMMAND "${SHARDFIT_PYTHON}" -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE torch_missing ERROR_QUIET)
if(torch_missing)
  message(FATAL_ERROR "${SHARDFIT_PYTHON} has no torch. Run `make build`, or set -DSHARDFIT_PYTHON.")
endif()

# shardfit calls private operators, which may change with any release.
file(STRINGS "${torch_root}/version.py" torch_version REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+" torch_release "${torch_version}")
if(torch_release VERSION_LESS 2.11 OR torch_release VERSION_GREATER 2.16)
  message(FATAL_ERROR "${torch_root} is torch ${torch_release}, and shardfit builds against 2.11 to 2.16. "
                      "Install one of those, or see docs/install.md.")
endif()

add_library(torch::cpu INTERFACE IMPORTED)
target_include_directories(torch::cpu INTERFACE "${torch_root}/include" "${SHARDFIT_GLOO_INCLUDE}")
# The wheel's headers bring their own fmt, which hides the system's and has no library.
target_compile_definitions(torch::cpu INTERFACE USE_DISTRIBUTED USE_C10D_GLOO FMT_HEADER_ONLY)
target_link_libraries(torch::cpu INTERFACE "${torch_root}/lib/libtorch_cpu.so" "${torch_root}/lib/libc10.so")
# at::parallel_for is inline OpenMP code, and must share the wheel's own thread pool.
if(EXISTS "${torch_root}/lib/libgomp.so.1")
  target_compile_options(torch::cpu INTERFACE ${OpenMP_CXX_FLAGS})
  target_link_libraries(torch::cpu INTERFACE "${torch_root}/lib/libgomp.so.1")
else()
  target_link_libraries(torch::cpu INTERFACE OpenMP::OpenMP_CXX)
endif()
target_link_options(torch::cpu INTERFACE "LINKER:--allow-shlib-undefined")

# c10d's process groups include the C++ front end.
add_library(torch::process_groups INTERFACE IMPORTED)
target_include_directories(torch::process_groups INTERFACE "${torch_root}/include/torch/csrc/api/include")

set(SHARDFIT_CUDA_MAJOR 0)
if(EXISTS "${torch_root}/lib/libtorch_cuda.so")
  cmake_path(GET torch_root PARENT_PATH site_packages)
  file(GLOB cuda_includes "${site_packages}/nvidia/cu[0-9]*/include" "${site_packages}/nvidia/cuda_*/include"
       "${site_packages}/nvidia/nccl/include")
  file(GLOB cudart "${site_packages}/nvidia/*/lib/libcudart.so.*")
  find_path(SHARDFIT_CUDA_CRT crt/host_config.h HINTS ${cuda_includes} "$ENV{CUDA_HOME}/include")
  if(SHARDFIT_CUDA_CRT AND cudart)
    string(REGEX REPLACE ".*libcudart\\.so\\.([0-9]+).*" "\\1" SHARDFIT_CUDA_MAJOR "${cudart}")
    add_library(torch::cuda INTERFACE IMPORTED)
    target_include_directories(torch::cuda INTERFACE ${cuda_includes} "${SHARDFIT_CUDA_CRT}")
    target_compile_definitions(torch::cuda INTERFACE USE_C10D_NCCL)
    target_link_libraries(torch::cuda INTERFACE torch::cpu "${torch_root}/lib/libtorch_cuda.so"
                                                "${torch_root}/lib/libc10_cuda.so" ${cudart})
    target_include_directories(torch::cuda INTERFACE "${PROJECT_BINARY_DIR}/generated")
  else()
    message(WARNING "Building without CUDA: its headers are incomplete. Run `pip install nvidia-cuda-crt`.")
  endif()
endif()
