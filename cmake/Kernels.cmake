# The fused CUDA kernels are compiled for the card at start-up, so the CUDA module carries their text. See docs/gpu.md.
option(SHARDFIT_FUSED_KERNELS "Use fused kernels on CUDA, and not only ATen's operators" ON)

foreach(part arguments kernels)
  set(fused_${part} "")
  if(SHARDFIT_FUSED_KERNELS)
    set(path "${PROJECT_SOURCE_DIR}/src/engine/ops/fused_${part}.h")
    file(READ "${path}" fused_${part})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
  endif()
endforeach()
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/generated/fused_text.h" @ONLY CONTENT [[
// Made by cmake/Kernels.cmake from ops/fused_arguments.h and ops/fused_kernels.h. Empty if they are left out.
#pragma once
constexpr const char* kFusedArgumentsText = R"text(@fused_arguments@)text";
constexpr const char* kFusedKernelsText = R"text(@fused_kernels@)text";
]])
target_include_directories(torch::cuda INTERFACE "${PROJECT_BINARY_DIR}/generated")
