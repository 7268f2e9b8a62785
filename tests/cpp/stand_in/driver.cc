// libcuda. A module is what the stand-in's NVRTC has made: the name of one kernel. Later releases of
// torch also load binaries of their own, whose kernels go by the names that are asked for.
#include <cuda.h>

#include <string>
#include <string_view>

#include "stand_in/card.h"
#include "stand_in/queues.h"

struct CUfunc_st {
  std::string name;
};

struct CUmod_st {
  std::string kernel;  // Empty in a binary.
};

struct CUctx_st {};

namespace stand_in {
namespace {

template <class To, class From>
CUresult give(To* to, From value) {
  *to = value;
  return CUDA_SUCCESS;
}

CUresult give_text(char* to, int size, const std::string& text) { return give(to + text.copy(to, size - 1), '\0'); }

}  // namespace

extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "refused by the stand-in"); }

// cuBLAS and its kin each hold a copy of the runtime, which asks for the driver's private tables as it is loaded.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuDeviceGetCount(int* cards) { return give(cards, settings().cards); }
CUresult cuDeviceGet(CUdevice* card, int index) { return give(card, index); }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { return give_text(name, size, settings().name); }
CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice card) { return give_text(id, size, bus_id_of(card)); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) { return give(value, attribute(which)); }
CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice) { return give(bytes, settings().card_bytes); }

CUresult cuDevicePrimaryCtxGetState(CUdevice card, unsigned* flags, int* active) {
  *flags = 0;
  return give(active, card == card_in_use());
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice card) {
  use_card(card);
  return give(context, &lasting<CUctx_st>());
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return give(context, thread_has_context ? &lasting<CUctx_st>() : nullptr);
}

CUresult cuCtxSetCurrent(CUcontext) { return use_card(card_in_use()), CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (!thread_has_context) return CUDA_ERROR_INVALID_CONTEXT;
  constexpr std::string_view kFatBinary = "\x50\xed\x55\xba";
  const std::string_view text = static_cast<const char*>(image);
  return give(module, new CUmod_st{std::string(text.starts_with(kFatBinary) ? "" : text)});
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return give(function, new CUfunc_st{module->kernel.empty() ? name : module->kernel});
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned, CUstream stream, void**, void**) {
  if (!thread_has_context) return CUDA_ERROR_INVALID_CONTEXT;
  launch(stream, function->name, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z});
  return CUDA_SUCCESS;
}

}  // extern "C"

}  // namespace stand_in
