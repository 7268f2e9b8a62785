// The entries for Python, which loads the module by itself.
#include <torch/headeronly/version.h>

#include "binding/library.h"

extern "C" int shardfit_torch_release() { return TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR; }

extern "C" void shardfit_register_library() { shardfit::register_library(shardfit::module_platform()); }
