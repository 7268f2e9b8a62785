# shardfit_folder(NAME [USES folder...] [LINKS library...] [PRIVATE library...])
#
# Makes the static library shardfit_NAME from the folder NAME. Its include path shows only that folder and those that
# it USES, so an include against the direction of the dependencies does not compile.
function(shardfit_folder name)
  cmake_parse_arguments(arg "" "" "USES;LINKS;PRIVATE" ${ARGN})
  set(folder "${CMAKE_CURRENT_SOURCE_DIR}/${name}")
  set(root "${PROJECT_BINARY_DIR}/include-roots/${name}")
  file(MAKE_DIRECTORY "${root}")
  file(CREATE_LINK "${folder}" "${root}/${name}" SYMBOLIC)

  file(GLOB sources CONFIGURE_DEPENDS "${folder}/*.cc" "${folder}/*.h")
  list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
  if(NOT sources)
    set(sources "${PROJECT_SOURCE_DIR}/src/base/error.h")
  endif()
  add_library(shardfit_${name} STATIC ${sources})
  set_target_properties(shardfit_${name} PROPERTIES LINKER_LANGUAGE CXX SHARDFIT_USES "${arg_USES}")
  set_target_properties(shardfit_${name} PROPERTIES UNITY_BUILD ${SHARDFIT_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(shardfit_${name} PUBLIC "$<BUILD_INTERFACE:${root}>" $<INSTALL_INTERFACE:include/shardfit>)
  list(TRANSFORM arg_USES PREPEND shardfit_)
  target_link_libraries(shardfit_${name} PUBLIC ${arg_USES} ${arg_LINKS} PRIVATE ${arg_PRIVATE})
endfunction()
