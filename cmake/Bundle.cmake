# Runs at install time. Copies to `destination` the shared libraries that `program` and `modules` need, except for the C
# and C++ libraries, which every system has, and those that come with torch.
cmake_policy(VERSION 3.22)
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES "${program}" MODULES ${modules} RESOLVED_DEPENDENCIES_VAR libraries
     PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\\+\\+)\\.so"
                         "^lib(torch|c10|gomp|cudart)")

cmake_path(ABSOLUTE_PATH destination BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}")
foreach(library IN LISTS libraries)
  # Under the name that it is asked for by, since a wheel cannot hold links.
  cmake_path(GET library FILENAME name)
  file(REAL_PATH "${library}" file)
  file(INSTALL DESTINATION "${destination}" TYPE FILE RENAME "${name}" FILES "${file}")
endforeach()
