# The folders, lowest first. These need no libtorch:
shardfit_folder(base LINKS nlohmann_json::nlohmann_json Threads::Threads PRIVATE fmt::fmt)
shardfit_folder(config USES base PRIVATE fmt::fmt PkgConfig::yaml)
shardfit_folder(hub USES base PRIVATE fmt::fmt CURL::libcurl OpenSSL::Crypto)
shardfit_folder(tokenizer USES base PRIVATE fmt::fmt PkgConfig::onig PkgConfig::utf8proc PkgConfig::sentencepiece OpenSSL::Crypto)
shardfit_folder(data USES config tokenizer PRIVATE fmt::fmt PkgConfig::utf8proc PkgConfig::xxhash)
shardfit_folder(plan USES data hub PRIVATE fmt::fmt ${CMAKE_DL_LIBS})
shardfit_folder(report USES plan PRIVATE fmt::fmt)
shardfit_folder(tuning USES plan PRIVATE fmt::fmt)
shardfit_folder(launch USES plan PRIVATE fmt::fmt ${CMAKE_DL_LIBS})
shardfit_folder(output USES launch tuning PRIVATE fmt::fmt)
shardfit_folder(cli USES output report PRIVATE fmt::fmt)
target_compile_definitions(shardfit_launch PRIVATE SHARDFIT_CUDA_MAJOR=${SHARDFIT_CUDA_MAJOR})

# These do:
shardfit_folder(device USES base LINKS torch::cpu)
shardfit_folder(ops USES device PRIVATE PkgConfig::hwy)
shardfit_folder(comm USES device launch PRIVATE torch::process_groups)
shardfit_folder(model USES ops plan)
shardfit_folder(zero USES comm ops)
shardfit_folder(checkpoint USES zero output)
shardfit_folder(train USES checkpoint model report)

add_executable(shardfit cli/main.cc)
target_link_libraries(shardfit PRIVATE shardfit_cli fmt::fmt)
target_compile_definitions(shardfit PRIVATE SHARDFIT_VERSION="${PROJECT_VERSION}")
set_target_properties(shardfit PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

# The program loads one of these modules, from its own folder, when it trains. See launch/engine.h.
function(shardfit_module name folder)
  add_library(${name}_module MODULE ${folder}/main.cc)
  target_link_libraries(${name}_module PRIVATE shardfit_${folder})
  target_link_options(${name}_module PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
  set_target_properties(${name}_module PROPERTIES OUTPUT_NAME shardfit_${name}
                                                  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
  add_dependencies(shardfit ${name}_module)
endfunction()

shardfit_module(engine train)
if(TARGET torch::cuda)
  shardfit_folder(cuda USES train LINKS torch::cuda PRIVATE torch::process_groups)
  shardfit_module(cuda cuda)
endif()
