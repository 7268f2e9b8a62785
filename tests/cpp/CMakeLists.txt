find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

# Each folder here tests the folder of the same name in src/, as one program.
file(GLOB folders CONFIGURE_DEPENDS LIST_DIRECTORIES true RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" "*")
foreach(folder IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS "${folder}/*.cc")
  if(NOT sources OR NOT TARGET shardfit_${folder})
    continue()
  endif()
  add_executable(${folder}_test ${sources})
  set_target_properties(${folder}_test PROPERTIES UNITY_BUILD ${SHARDFIT_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${folder}_test PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
  target_compile_definitions(${folder}_test PRIVATE SHARDFIT_SHARED_DIR="${PROJECT_SOURCE_DIR}/../shared")
  target_compile_options(${folder}_test PRIVATE -O0)  # Halves the time to build; the code under test is optimised.
  target_link_libraries(${folder}_test PRIVATE shardfit_${folder} GTest::gmock_main rapidcheck)
  add_test(NAME ${folder} COMMAND ${folder}_test --gtest_brief=1)
  set_tests_properties(${folder} PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1" TIMEOUT 600)
endforeach()

# The ops run on two threads, and an OpenMP thread that spins makes them many times slower on a busy machine.
set_property(TEST ops APPEND PROPERTY ENVIRONMENT "OMP_WAIT_POLICY=passive")

# The Python tests compare this program's ids with those of the tokenizers library.
add_executable(encode tools/encode.cc)
target_link_libraries(encode PRIVATE shardfit_tokenizer)

# They render this one's Jinja templates with transformers.
add_executable(chat_format tools/chat_format.cc)
target_link_libraries(chat_format PRIVATE shardfit_data)

# bench/adamw.py runs this one.
add_executable(adamw_rate tools/adamw_rate.cc)
target_link_libraries(adamw_rate PRIVATE shardfit_ops)
