# The fused CUDA kernels are compiled for the card at start-up, so the CUDA module carries their text. See docs/gpu.md.
# They are the files ops/fused*_kernels.h, and each is named by a struct in ops/fused*_arguments.h.
option(SHARDFIT_FUSED_KERNELS "Use fused kernels on CUDA, and not only ATen's operators" ON)

function(shardfit_list_fused_kernels)
  set(engine "${PROJECT_SOURCE_DIR}/src/engine")
  file(GLOB headers CONFIGURE_DEPENDS RELATIVE "${engine}" "${engine}/ops/fused*_arguments.h"
       "${engine}/ops/fused*_kernels.h")
  foreach(header IN LISTS headers)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${engine}/${header}")
    file(READ "${engine}/${header}" text)
    string(APPEND includes "#include \"${header}\"\n")
    string(REGEX MATCHALL "kName = \"[A-Za-z0-9]+\"" names "${text}")
    list(APPEND kernels ${names})
    if(NOT SHARDFIT_FUSED_KERNELS)
      set(text "")
    endif()
    string(APPEND names_of_files "\"${header}\", ")
    string(APPEND texts "R\"text(${text})text\",\n")
  endforeach()
  list(TRANSFORM kernels REPLACE "kName = \"(.+)\"" "\\1")
  list(JOIN kernels ", " kernels)

  file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/generated/fused_text.h" @ONLY CONTENT [[
// Made by cmake/Kernels.cmake. The texts are empty if the kernels are left out.
#pragma once
#include <array>
constexpr std::array kFusedHeaderNames{@names_of_files@};
constexpr std::array kFusedHeaderTexts{@texts@};
]])
  file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/generated/all_fused_kernels.h" @ONLY CONTENT [[
// Made by cmake/Kernels.cmake, for the tests' emulation of a GPU.
#pragma once
@includes@
#define SHARDFIT_ALL_FUSED_KERNELS @kernels@
]])
endfunction()
shardfit_list_fused_kernels()
