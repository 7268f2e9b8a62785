// libcudart. Kernels do nothing, and whatever is copied from the device is zeros.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>

#include "stand_in/card.h"
#include "stand_in/ledger.h"
#include "stand_in/queues.h"

namespace stand_in {
namespace {

struct KernelNames {
  std::mutex mutex;
  std::unordered_map<const void*, const char*> of_function;
};

// What `<<<...>>>` passes to the kernel's host function.
struct CallConfiguration {
  dim3 grid;
  dim3 block;
  std::size_t shared_bytes = 0;
  void* stream = nullptr;
};

thread_local CallConfiguration configuration;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t refuse(cudaError_t error) { return last_error = error; }

template <class To, class From>
cudaError_t answer(To* to, From value) {
  if (to != nullptr) *to = value;
  return cudaSuccess;
}

cudaError_t launch_function(const void* function, dim3 grid, dim3 block, cudaStream_t stream) {
  auto& names = lasting<KernelNames>();
  std::unique_lock lock(names.mutex);
  const char* name = names.of_function.at(function);
  lock.unlock();
  launch(stream, name, grid, block);
  return cudaSuccess;
}

void missing_driver_function() { fail("the driver is asked for a function that is not written here"); }

}  // namespace

extern "C" {

// ---- Devices and errors

cudaError_t cudaGetDeviceCount(int* cards) { return answer(cards, settings().cards); }
cudaError_t cudaGetDevice(int* card) { return answer(card, thread_card); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return answer(value, attribute(which)); }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaSetDevice(int card) {
  if (card < 0 || card >= settings().cards) return refuse(cudaErrorInvalidDevice);
  use_card(card);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int card) {
  text[bus_id_of(card).copy(text, size - 1)] = '\0';
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  settings().name.copy(card->name, sizeof(card->name) - 1);
  card->totalGlobalMem = settings().card_bytes;
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->sharedMemPerBlock = 48 << 10;
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->regsPerBlock = card->regsPerMultiprocessor = 1 << 16;
  card->l2CacheSize = 50 << 20;
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsDim[2] = 64;
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = 32;
  card->maxGridSize[0] = attribute(cudaDevAttrMaxGridDimX);
  card->maxGridSize[1] = card->maxGridSize[2] = 65535;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(missing_driver_function);
  return answer(status, cudaDriverEntryPointSuccess);
}

// ---- Memory

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  use_card(thread_card);
  *free = free_bytes();
  return answer(total, settings().card_bytes);
}

cudaError_t cudaMalloc(void** address, std::size_t size) {
  use_card(thread_card);
  *address = allocate(size);
  count("other", *address != nullptr ? "allocations" : "refused allocations");
  return *address != nullptr ? cudaSuccess : refuse(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* address) {
  use_card(thread_card);
  if (address == nullptr) return cudaSuccess;
  wait_for_device("cudaFree");
  release(address);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, std::size_t size, unsigned) {
  use_card(thread_card);
  count("other", "registrations");
  return pin(address, size) ? cudaSuccess : refuse(cudaErrorInvalidValue);
}

cudaError_t cudaHostUnregister(void* address) {
  return unpin(address) ? cudaSuccess : refuse(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaHostAlloc(void** address, std::size_t size, unsigned flags) {
  *address = std::malloc(size);
  return cudaHostRegister(*address, size, flags);
}

cudaError_t cudaFreeHost(void* address) {
  const cudaError_t result = cudaHostUnregister(address);
  std::free(address);
  return result;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const Place place = place_of(address, 1, "a query");
  *attributes = {};
  attributes->device = card_in_use();
  attributes->type = place == Place::kDevice   ? cudaMemoryTypeDevice
                     : place == Place::kPinned ? cudaMemoryTypeHost
                                               : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  if (size == 0) return cudaSuccess;
  const Place target = place_of(to, size, "a copy");
  const Place source = place_of(from, size, "a copy");
  const bool up = target == Place::kDevice;
  const bool down = source == Place::kDevice;
  const cudaMemcpyKind found = !up ? cudaMemcpyDeviceToHost : down ? cudaMemcpyDeviceToDevice : cudaMemcpyHostToDevice;
  if ((!up && !down) || (kind != found && kind != cudaMemcpyDefault)) fail("a copy does not go the way that it says");
  const char* way = !up ? "to host" : down ? "on device" : "to device";
  enqueue(stream, "copies", way);
  count("bytes", way, static_cast<int64_t>(size));
  if (!up) std::memset(to, 0, size);
  if (target == Place::kPageable || source == Place::kPageable) demand_a_wait();
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int, std::size_t size, cudaStream_t stream) {
  require_on_device(to, size, "a memset");
  enqueue(stream, "calls", "memset");
  return cudaSuccess;
}

// ---- Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  answer(least, 0);
  return answer(greatest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  use_card(thread_card);
  return answer(stream, new CUstream_st{priority, {}});
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, std::size_t*) {
  return cudaStreamIsCapturing(stream, status);
}
#endif

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  use_card(thread_card);
  return answer(event, new CUevent_st{(flags & cudaEventDisableTiming) == 0, false, {}, {}});
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return record(event, stream), cudaSuccess; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return make_wait(stream, event), cudaSuccess;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for(event), cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for(stream), cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return wait_for_device("cudaDeviceSynchronize"), cudaSuccess; }

// A thread that polls, as NCCL's watchdog does, would otherwise never see the end.
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->timed || !end->timed) return refuse(cudaErrorInvalidResourceHandle);
  if (!is_reached(start) || !is_reached(end)) fail("the time of an event is read before anyone has waited for it");
  return answer(milliseconds, std::chrono::duration<float, std::milli>(end->time - start->time).count());
}

// ---- Kernels. The functions with two underscores are those that nvcc's code calls.

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, char*, char*, const char*, int, std::size_t, int, int) {}

void __cudaRegisterFunction(void**, const char* function, char*, const char* name, int, uint3*, uint3*, dim3*, dim3*,
                            int*) {
  auto& names = lasting<KernelNames>();
  const std::lock_guard lock(names.mutex);
  names.of_function[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, std::size_t shared_bytes, void* stream) {
  configuration = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, std::size_t* shared_bytes, void** stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  return answer(stream, configuration.stream);
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) { return answer(kernel, function); }

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, std::size_t, cudaStream_t stream) {
  return launch_function(kernel, grid, block, stream);
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void**, std::size_t, cudaStream_t stream) {
  return launch_function(function, grid, block, stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->binaryVersion = attributes->ptxVersion = settings().capability;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, std::size_t,
                                                                   unsigned) {
  return answer(blocks, 2);
}

}  // extern "C"

}  // namespace stand_in
