# With SHARDFIT_FUZZ, which takes clang, each target is a libFuzzer program. Otherwise it replays the files that it is
# given, so that the tests keep it working.
#
# shardfit_fuzzer(NAME FOLDER SOURCE...): the sanitized build takes only the named sources of src/, because it is slow.
function(shardfit_fuzzer name folder)
  add_executable(fuzz_${name} ${name}.cc)
  if(NOT SHARDFIT_FUZZ)
    target_link_libraries(fuzz_${name} PRIVATE fuzz_replay shardfit_${folder})
    target_compile_options(fuzz_${name} PRIVATE -O0)
    return()
  endif()
  list(TRANSFORM ARGN PREPEND "${PROJECT_SOURCE_DIR}/src/" OUTPUT_VARIABLE patterns)
  list(TRANSFORM patterns APPEND .cc)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  foreach(source IN LISTS sources)
    file(RELATIVE_PATH part "${PROJECT_SOURCE_DIR}/src" "${source}")
    string(MAKE_C_IDENTIFIER "fuzzed_${part}" part)
    if(NOT TARGET ${part})
      add_library(${part} OBJECT "${source}")
      target_link_libraries(${part} PUBLIC fuzz_libraries)
    endif()
    target_link_libraries(fuzz_${name} PRIVATE ${part})
  endforeach()
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endfunction()

if(SHARDFIT_FUZZ)
  add_compile_options(-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS -fsanitize=fuzzer-no-link,address,undefined
                      -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
  add_library(fuzz_libraries INTERFACE)
  target_include_directories(fuzz_libraries INTERFACE "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(fuzz_libraries INTERFACE fmt::fmt nlohmann_json::nlohmann_json OpenSSL::Crypto PkgConfig::onig
                                                 PkgConfig::utf8proc PkgConfig::sentencepiece PkgConfig::xxhash)
else()
  add_library(fuzz_replay STATIC replay.cc)
  target_link_libraries(fuzz_replay PRIVATE shardfit_base)
endif()

set(base base/*)
set(safetensors hub/config_file hub/family* hub/model_spec hub/rotary hub/safetensors hub/tensor_entry)
shardfit_fuzzer(safetensors hub ${base} ${safetensors})
shardfit_fuzzer(manifest output ${base} ${safetensors} data/checksum data/digest output/manifest)
shardfit_fuzzer(torch_file hub ${base} hub/pickle hub/tensor_entry hub/torch_file hub/zip)
shardfit_fuzzer(tokenizer tokenizer ${base} tokenizer/*)
shardfit_fuzzer(rows data ${base} tokenizer/* data/chat_template* data/checksum data/conversation data/detected_rows data/digest
                data/encoding* data/file_layout data/jinja data/json_value data/messages data/row_audit
                data/row_converter data/row_fields data/row_reader data/row_scan data/shuffle data/spool data/table_record
                data/text_stream data/token_file data/token_rows data/tools)
