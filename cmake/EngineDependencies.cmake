# What only the engine needs, beside libtorch.
find_package(OpenMP REQUIRED COMPONENTS CXX)
pkg_check_modules(hwy REQUIRED IMPORTED_TARGET libhwy)

# ProcessGroupGloo.hpp includes Gloo headers that the torch wheel lacks. Only the headers are taken from the system:
# libtorch exports its own, newer Gloo.
find_path(SHARDFIT_GLOO_INCLUDE gloo/algorithm.h REQUIRED)

include("${CMAKE_CURRENT_LIST_DIR}/Kernels.cmake")
