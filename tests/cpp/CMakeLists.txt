find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

# Each folder here tests the folder of the same name in src/ or src/engine/, as one program.
file(GLOB folders CONFIGURE_DEPENDS LIST_DIRECTORIES true RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" "*")
foreach(folder IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS "${folder}/*.cc")
  if(NOT sources OR NOT TARGET shardfit_${folder})
    continue()
  endif()
  add_executable(${folder}_test ${sources})
  set_target_properties(${folder}_test PROPERTIES UNITY_BUILD ${SHARDFIT_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${folder}_test PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}/generated")
  target_compile_definitions(${folder}_test PRIVATE SHARDFIT_SHARED_DIR="${PROJECT_SOURCE_DIR}/../shared")
  target_compile_options(${folder}_test PRIVATE -O0)  # Halves the time to build; the code under test is optimised.
  target_link_libraries(${folder}_test PRIVATE shardfit_${folder} GTest::gmock_main rapidcheck)
  add_test(NAME ${folder} COMMAND ${folder}_test --gtest_brief=1)
  set_tests_properties(${folder} PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1" TIMEOUT 600)
endforeach()

target_link_libraries(comm_test PRIVATE shardfit_launch)  # To start its ranks.

# The ops run on two threads, and an OpenMP thread that spins makes them many times slower on a busy machine.
set_property(TEST ops APPEND PROPERTY ENVIRONMENT "OMP_WAIT_POLICY=passive")

# The Python tests compare this program's ids with those of the tokenizers library.
add_executable(encode tools/encode.cc)
target_link_libraries(encode PRIVATE shardfit_tokenizer)

# They render this one's Jinja templates with transformers.
add_executable(chat_format tools/chat_format.cc)
target_link_libraries(chat_format PRIVATE shardfit_dataset)

# And they compare this one's bytes with bitsandbytes'.
add_executable(pack_weights tools/pack_weights.cc)
target_link_libraries(pack_weights PRIVATE shardfit_state_io)

# bench/adamw.py runs this one.
add_executable(adamw_rate tools/adamw_rate.cc)
target_link_libraries(adamw_rate PRIVATE shardfit_ops)

# bench/gpu_check runs this one.
add_executable(op_times tools/op_times.cc)
target_link_libraries(op_times PRIVATE shardfit_ops ${CMAKE_DL_LIBS})

# The Python tests run the CUDA module over this library. It is preloaded, and found under the names of the three
# libraries that are opened by name. It takes CUDA's headers, and none of its libraries.
if(TARGET torch::cuda)
  file(GLOB sources CONFIGURE_DEPENDS stand_in/*.cc)
  add_library(stand_in SHARED ${sources})
  set(folder "${PROJECT_BINARY_DIR}/tests/stand_in")
  set_target_properties(stand_in PROPERTIES UNITY_BUILD ${SHARDFIT_UNITY} UNITY_BUILD_BATCH_SIZE 0
                                            LIBRARY_OUTPUT_DIRECTORY "${folder}")
  target_include_directories(stand_in PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
  target_include_directories(stand_in SYSTEM PRIVATE $<TARGET_PROPERTY:torch::cuda,INTERFACE_INCLUDE_DIRECTORIES>)
  target_link_libraries(stand_in PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  file(MAKE_DIRECTORY "${folder}")
  foreach(name libcuda.so.1 libnvidia-ml.so.1 libnvrtc.so.${SHARDFIT_CUDA_MAJOR})
    file(CREATE_LINK libstand_in.so "${folder}/${name}" SYMBOLIC)
  endforeach()

  add_library(planted_wait SHARED tools/planted_wait.cc)
  set_target_properties(planted_wait PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${folder}")
  target_link_libraries(planted_wait PRIVATE torch::cpu)
endif()
