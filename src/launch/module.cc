#include "launch/module.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include "base/error.h"
#include "base/files.h"

namespace shardfit {

void* engine_symbol(DeviceKind kind, const char* name) {
  const bool cuda = kind == DeviceKind::kCuda;
  const Path module = std::filesystem::read_symlink("/proc/self/exe").parent_path() /
                      (cuda ? "libshardfit_cuda.so" : "libshardfit_engine.so");
  void* library = dlopen(module.c_str(), RTLD_LAZY | RTLD_LOCAL);
  void* entry = library == nullptr ? nullptr : dlsym(library, name);
  if (entry == nullptr) {
    throw UserError(fmt::format("cannot load the {} engine: {}. Run `make build` again{}.", name_of(kind), dlerror(),
                                cuda ? " with a CUDA build of torch, or give --device cpu" : ""));
  }
  return entry;
}

}  // namespace shardfit
