#include "cuda/compiler.h"

#include <cuda_runtime_api.h>
#include <fmt/core.h>
#include <fused_text.h>
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "base/files.h"
#include "cuda/shared_library.h"

namespace shardfit {
namespace {

// The wheels put NVRTC beside the CUDA runtime (CUDA 13) or in a folder next to its own (CUDA 12).
SharedLibrary load_nvrtc() {
  const std::string name = fmt::format("libnvrtc.so.{}", CUDART_VERSION / 1000);
  Dl_info runtime{};
  if (dladdr(reinterpret_cast<void*>(&cudaGetDeviceCount), &runtime) == 0) return SharedLibrary(name);
  const Path beside = Path(runtime.dli_fname).parent_path();
  for (const Path& folder : {beside, beside / "../../cuda_nvrtc/lib"}) {
    if (!std::filesystem::exists(folder / name)) continue;
    // NVRTC asks for this part of itself by name alone, and so finds it only if it is loaded already.
    for (const Path& file : std::filesystem::directory_iterator(folder)) {
      if (file.filename().string().starts_with("libnvrtc-builtins.so.")) dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
    }
    return SharedLibrary(folder / name);
  }
  return SharedLibrary(name);
}

const SharedLibrary& nvrtc() {
  static const SharedLibrary library = load_nvrtc();
  return library;
}

#define SHARDFIT_NVRTC(name) SHARDFIT_FUNCTION_OF(nvrtc(), name)

void check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) throw RunError(SHARDFIT_NVRTC(nvrtcGetErrorString)(result));
}

// The newest architecture that NVRTC knows and the card can run.
int architecture_for(int compute_capability) {
  int count = 0;
  check(SHARDFIT_NVRTC(nvrtcGetNumSupportedArchs)(&count));
  std::vector<int> known(count);  // Ascending.
  check(SHARDFIT_NVRTC(nvrtcGetSupportedArchs)(known.data()));
  const auto newer = std::ranges::upper_bound(known, compute_capability);
  if (newer == known.begin()) throw RunError(fmt::format("NVRTC has no code for sm{}", compute_capability));
  return *(newer - 1);
}

std::string source_of(const ops::fused::Launch& launch) {
  const char* type = launch.type == DType::kFloat32    ? "float"
                     : launch.type == DType::kBFloat16 ? "BFloat16"
                                                       : "Float16";
  std::string includes;
  for (const char* name : kFusedHeaderNames) includes += fmt::format("#include \"{}\"\n", name);
  return includes + fmt::format(
                        "using namespace shardfit::ops::fused;\n"
                        "static_assert(sizeof({0}) == {1}, \"the two compilers lay the arguments out differently\");\n"
                        "extern \"C\" __global__ void __launch_bounds__(kMostThreads) {2}(const {0} arguments) {{ "
                        "run<{3}>(arguments); "
                        "}}\n",
                        launch.kernel, launch.arguments_size, kKernelEntry, type);
}

// One of a program's products. Text keeps its final null.
std::string product_of(nvrtcProgram program, decltype(&nvrtcGetPTXSize) get_size, decltype(&nvrtcGetPTX) get) {
  std::size_t size = 0;
  check(get_size(program, &size));
  std::string product(size, '\0');
  check(get(program, product.data()));
  return product;
}

}  // namespace

bool built_with_fused_kernels() { return *kFusedHeaderTexts.front() != '\0'; }

std::string compile_kernel(const ops::fused::Launch& launch, int compute_capability) {
  const int architecture = architecture_for(compute_capability);
  const bool native = architecture == compute_capability;
  nvrtcProgram program = nullptr;
  check(SHARDFIT_NVRTC(nvrtcCreateProgram)(&program, source_of(launch).c_str(), launch.kernel, kFusedHeaderTexts.size(),
                                           kFusedHeaderTexts.data(), kFusedHeaderNames.data()));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program,
                                                                            SHARDFIT_NVRTC(nvrtcDestroyProgram));

  const std::string target = fmt::format("--gpu-architecture={}_{}", native ? "sm" : "compute", architecture);
  const std::array options{target.c_str(), "--std=c++17", "--device-as-default-execution-space"};
  if (SHARDFIT_NVRTC(nvrtcCompileProgram)(program, options.size(), options.data()) != NVRTC_SUCCESS) {
    const std::string log =
        product_of(program, SHARDFIT_NVRTC(nvrtcGetProgramLogSize), SHARDFIT_NVRTC(nvrtcGetProgramLog));
    throw RunError(fmt::format("NVRTC cannot compile {}: {}", launch.kernel, log.c_str()));
  }
  return native ? product_of(program, SHARDFIT_NVRTC(nvrtcGetCUBINSize), SHARDFIT_NVRTC(nvrtcGetCUBIN))
                : product_of(program, SHARDFIT_NVRTC(nvrtcGetPTXSize), SHARDFIT_NVRTC(nvrtcGetPTX));
}

}  // namespace shardfit
