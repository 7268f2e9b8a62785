# Component "program", which is also the wheel's content:
#   bin/shardfit    lib/shardfit/ (the engine modules, the libraries that they and the program need, and the DeepSpeed
#   interface)    share/
# Component "library": the folders that need no libtorch, their headers, and the CMake package.
# libtorch is in neither. launch/module.cc finds it at run time.
option(SHARDFIT_BUNDLE "Install copies of the third-party libraries with the program" ON)

if(SKBUILD)
  set(bin "${SKBUILD_SCRIPTS_DIR}")
  set(data "${SKBUILD_DATA_DIR}/")
else()
  set(bin bin)
  set(data "")
  file(CONFIGURE OUTPUT torch.txt CONTENT "${torch_root}\n")
  install(FILES "${PROJECT_BINARY_DIR}/torch.txt" DESTINATION lib/shardfit COMPONENT program)
endif()

get_property(modules GLOBAL PROPERTY SHARDFIT_MODULES)
# An RPATH, unlike a RUNPATH, also serves the libraries that the bundled ones need. The second entry is for conda, whose
# C++ library may be newer than the system's.
foreach(target shardfit ${modules})
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endforeach()
set_target_properties(shardfit PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/shardfit;$ORIGIN/../lib")
set_target_properties(${modules} PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS shardfit DESTINATION "${bin}" COMPONENT program)
install(TARGETS ${modules} DESTINATION "${data}lib/shardfit" COMPONENT program)
install(DIRECTORY python/deepspeed_api DESTINATION "${data}lib/shardfit" COMPONENT program PATTERN __pycache__ EXCLUDE)

if(SHARDFIT_BUNDLE)
  list(TRANSFORM modules REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE module_files)
  install(CODE "set(program [[$<TARGET_FILE:shardfit>]])
                set(modules [[${module_files}]])
                set(destination [[${data}lib/shardfit]])
                set(CMAKE_OBJDUMP [[${CMAKE_OBJDUMP}]])
                include([[${CMAKE_CURRENT_LIST_DIR}/Bundle.cmake]])" COMPONENT program)
endif()

foreach(shell_and_file bash:bash-completion/completions/shardfit zsh:zsh/site-functions/_shardfit
                       fish:fish/vendor_completions.d/shardfit.fish)
  string(REGEX MATCH "(.*):(.*)/(.*)" _ "${shell_and_file}")
  set(script "${PROJECT_BINARY_DIR}/completion.${CMAKE_MATCH_1}")
  install(CODE "execute_process(COMMAND [[$<TARGET_FILE:shardfit>]] completion ${CMAKE_MATCH_1} OUTPUT_FILE [[${script}]]
                                COMMAND_ERROR_IS_FATAL ANY)" COMPONENT program)
  install(FILES "${script}" DESTINATION "${data}share/${CMAKE_MATCH_2}" RENAME "${CMAKE_MATCH_3}" COMPONENT program)
endforeach()

# What the command line uses, directly or not.
set(folders cli)
set(unvisited cli)
while(unvisited)
  list(POP_FRONT unvisited folder)
  get_target_property(used shardfit_${folder} SHARDFIT_USES)
  list(REMOVE_ITEM used ${folders})
  list(APPEND folders ${used})
  list(APPEND unvisited ${used})
endwhile()
foreach(folder IN LISTS folders)
  set_target_properties(shardfit_${folder} PROPERTIES EXPORT_NAME ${folder})
  install(TARGETS shardfit_${folder} EXPORT shardfit DESTINATION lib COMPONENT library)
  install(DIRECTORY src/${folder} DESTINATION include/shardfit COMPONENT library FILES_MATCHING PATTERN "*.h")
endforeach()

add_library(shardfit_library INTERFACE)
set_target_properties(shardfit_library PROPERTIES EXPORT_NAME shardfit)
target_link_libraries(shardfit_library INTERFACE shardfit_cli)
target_compile_features(shardfit_library INTERFACE cxx_std_20)
install(TARGETS shardfit_library EXPORT shardfit COMPONENT library)
install(EXPORT shardfit NAMESPACE shardfit:: FILE shardfitTargets.cmake DESTINATION lib/cmake/shardfit COMPONENT library)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(shardfitConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/shardfitConfig.cmake cmake/Dependencies.cmake "${PROJECT_BINARY_DIR}/shardfitConfigVersion.cmake"
        DESTINATION lib/cmake/shardfit COMPONENT library)
