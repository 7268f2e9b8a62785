# A project that uses the installed library. tests/python/test_install.py builds and runs it.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES C CXX)

find_package(shardfit 0.1 REQUIRED)
add_executable(consumer main.cc)
target_link_libraries(consumer PRIVATE shardfit::shardfit)
