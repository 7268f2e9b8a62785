# Lists the files src/arch/family_NAME.cc for arch/family.cc, so that a new family changes no other file.
file(GLOB families CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/arch/family_*.cc")
list(TRANSFORM families REPLACE "^.*/family_([^/]+)\\.cc$" "each(\\1)")
list(JOIN families " " families)
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/generated/family_files.h" @ONLY CONTENT [[
#pragma once
#define SHARDFIT_FAMILY_FILES(each) @families@
]])
target_include_directories(shardfit_arch PRIVATE "${PROJECT_BINARY_DIR}/generated")
