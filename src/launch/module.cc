#include "launch/module.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <cstdlib>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "launch/torch_package.h"

namespace shardfit {
namespace {

Path program_folder() { return std::filesystem::read_symlink("/proc/self/exe").parent_path(); }

void* load(const Path& library) {
  if (void* handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_LOCAL)) return handle;
  throw UserError(fmt::format("cannot load {}: {}. Install shardfit and torch again, or run `make build` again.",
                              library.filename().string(), dlerror()));
}

// An installed module names libtorch's libraries without their folder, and so takes those that are loaded already.
void load_torch(bool cuda, const Path& modules) {
  std::vector<Path> candidates;
  if (const auto chosen = environment("SHARDFIT_TORCH")) {
    if (std::error_code ignored; !exists(Path(*chosen) / "version.py", ignored)) {
      throw UserError(
          fmt::format("SHARDFIT_TORCH is {}, which has no version.py. Name a torch package's own folder, "
                      "such as .../site-packages/torch.",
                      in_quotes(*chosen, 400)));
    }
    candidates.emplace_back(*chosen);
  } else {
    for (const Path& folder : package_folders(modules.parent_path().parent_path()))
      candidates.push_back(folder / "torch");
    const Path built_with = modules / "torch.txt";  // A wheel has none.
    if (std::error_code ignored; exists(built_with, ignored)) candidates.emplace_back(trim(read_file(built_with)));
  }
  const Path torch = choose_torch(candidates, {SHARDFIT_TORCH_RELEASE, cuda ? SHARDFIT_CUDA_MAJOR : 0});
  load(torch / "lib" / (cuda ? "libtorch_cuda.so" : "libtorch_cpu.so"));
}

// At the end of a parallel region an OpenMP thread spins, by default for milliseconds, and then sleeps. On busy cores
// it keeps the very thread that it waits for from running. This spin is about as long as waking a thread takes: it
// bridges the gap between two ops, and wastes little where it fails. libgomp reads the variable as it is loaded.
void bound_spinning() {
  if (!environment("OMP_WAIT_POLICY")) setenv("GOMP_SPINCOUNT", "1000", /*replace=*/0);
}

void* load_module(DeviceKind kind) {
  bound_spinning();
  const bool cuda = kind == DeviceKind::kCuda;
  if (cuda && SHARDFIT_CUDA_MAJOR == 0) {
    throw UserError(
        "this build has no CUDA. Build with a CUDA build of torch (see docs/install.md), or give --device cpu.");
  }
  const char* name = cuda ? "libshardfit_cuda.so" : "libshardfit_engine.so";
  const Path beside = program_folder() / name;  // In a build folder, where a module knows the way to its torch.
  if (std::error_code ignored; exists(beside, ignored)) {
    if (environment("SHARDFIT_TORCH")) load_torch(cuda, beside.parent_path());
    return load(beside);
  }
  const auto named = environment("SHARDFIT_MODULES");
  const Path modules = named ? (std::filesystem::absolute(*named) / name).lexically_normal().parent_path()
                             : program_folder().parent_path() / "lib/shardfit";
  load_torch(cuda, modules);
  return load(modules / name);
}

}  // namespace

void* engine_symbol(DeviceKind kind, const char* name) {
  if (void* entry = dlsym(load_module(kind), name)) return entry;
  throw UserError(fmt::format("the {} engine has no {}, so it is of another version. Install or build shardfit again.",
                              name_of(kind), name));
}

}  // namespace shardfit
