# The folders, lowest first. These need no libtorch:
shardfit_folder(base LINKS nlohmann_json::nlohmann_json Threads::Threads PRIVATE fmt::fmt)
shardfit_folder(config USES base PRIVATE fmt::fmt PkgConfig::yaml)
shardfit_folder(hub USES base PRIVATE fmt::fmt CURL::libcurl OpenSSL::Crypto)
shardfit_folder(tokenizer USES base PRIVATE fmt::fmt PkgConfig::onig PkgConfig::utf8proc)
shardfit_folder(data USES config tokenizer PRIVATE fmt::fmt)
shardfit_folder(plan USES data hub PRIVATE fmt::fmt ${CMAKE_DL_LIBS})
shardfit_folder(report USES plan PRIVATE fmt::fmt)

# These do:
shardfit_folder(device USES base LINKS torch::cpu)
shardfit_folder(ops USES device PRIVATE PkgConfig::hwy)
