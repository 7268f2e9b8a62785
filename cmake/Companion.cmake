# The program carries the text of the companion's modules, so that the two cannot be of different versions and it needs
# no path to them. See src/companion/companion.h.
file(GLOB paths CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/python/shardfit/_companion/*.py")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${paths})
set(companion_modules "")
foreach(path IN LISTS paths)
  cmake_path(GET path STEM name)
  file(READ "${path}" text)
  string(APPEND companion_modules "    {\"${name}\", R\"python(${text})python\"},\n")
endforeach()
if(NOT SKBUILD)  # A wheel runs elsewhere than it was built.
  set(build_python "${SHARDFIT_PYTHON}")
endif()
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/generated/companion_text.h" @ONLY CONTENT [[
// Made by cmake/Companion.cmake from the files in python/shardfit/_companion.
#pragma once
#include <utility>
constexpr const char* kBuildPython = R"text(@build_python@)text";
constexpr std::pair<const char*, const char*> kCompanionModules[] = {
@companion_modules@};
]])
