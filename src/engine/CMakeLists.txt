# The folders that need libtorch, lowest first.
shardfit_folder(device USES base LINKS torch::cpu)
shardfit_folder(ops USES device PRIVATE PkgConfig::hwy)
set_target_properties(shardfit_ops PROPERTIES UNITY_BUILD OFF)  # Highway includes a file once for each instruction set.
shardfit_folder(comm USES device PRIVATE torch::process_groups)
shardfit_folder(zero USES comm ops shard)
shardfit_folder(platform USES comm launch)
shardfit_folder(model USES ops plan)
shardfit_folder(state_io USES checkpoint zero)
shardfit_folder(sweep USES model zero)
shardfit_folder(objectives USES checkpoint sweep)
shardfit_folder(train USES objectives platform report state_io)
shardfit_folder(infer USES model platform state_io)
shardfit_folder(doctor USES ops platform)
shardfit_folder(binding USES train)

# The program loads one of these modules when it runs a model. See launch/module.h.
function(shardfit_module name folder)
  file(GLOB entries CONFIGURE_DEPENDS binding/main.cc doctor/main.cc infer/main.cc)
  add_library(${name}_module MODULE ${folder}/main.cc ${entries})
  target_link_libraries(${name}_module PRIVATE shardfit_${folder} shardfit_binding shardfit_doctor shardfit_infer)
  target_link_options(${name}_module PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
  set_target_properties(${name}_module PROPERTIES OUTPUT_NAME shardfit_${name}
                                                  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
  add_dependencies(shardfit ${name}_module)
  set_property(GLOBAL APPEND PROPERTY SHARDFIT_MODULES ${name}_module)
endfunction()

shardfit_module(engine train)
if(TARGET torch::cuda)
  shardfit_folder(cuda USES doctor train LINKS torch::cuda PRIVATE torch::process_groups ${CMAKE_DL_LIBS})
  shardfit_module(cuda cuda)
endif()

# The DeepSpeed interface finds the modules in the folder above it, here and where it is installed.
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/python/deepspeed_api" "${PROJECT_BINARY_DIR}/deepspeed_api" SYMBOLIC)
