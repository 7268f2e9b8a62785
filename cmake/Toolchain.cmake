# Warnings, and the tools that shorten a build where they are installed.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition
                    $<$<BOOL:${SHARDFIT_WERROR}>:-Werror>)
# g++ 12 reports overlaps that cannot happen inside std::string's own operator+ (GCC bug 105329).
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)

find_program(SHARDFIT_CCACHE ccache)
if(SHARDFIT_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${SHARDFIT_CCACHE}")
endif()

include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=mold SHARDFIT_HAS_MOLD)
if(SHARDFIT_HAS_MOLD)
  add_link_options(-fuse-ld=mold)
endif()
