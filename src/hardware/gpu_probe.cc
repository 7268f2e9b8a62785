#include "hardware/gpu_probe.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <sstream>

#include "base/error.h"
#include "base/files.h"

namespace shardfit {
namespace {

// A driver that is not in persistence mode can take many seconds for each card.
constexpr int kPatienceSeconds = 180;

// From cuda.h and nvml.h. In both libraries, 0 is success.
constexpr int kNoDevice = 100;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
struct NvmlMemory {
  unsigned long long total = 0;
  unsigned long long free = 0;
  unsigned long long used = 0;
};

template <class... Arguments>
int call(void* library, const char* function, Arguments... arguments) {
  void* address = library != nullptr ? dlsym(library, function) : nullptr;
  return address != nullptr ? reinterpret_cast<int (*)(Arguments...)>(address)(arguments...) : -1;
}

// Runs in the child. The driver's CUDA version and a line of "capability total free name" for each GPU, or "!" and the
// problem.
std::string ask_driver(const std::string& cuda_library, const std::string& nvml_library) {
  void* cuda = dlopen(cuda_library.c_str(), RTLD_NOW);
  if (cuda == nullptr) return fmt::format("!no NVIDIA driver is installed ({} cannot be loaded)", cuda_library);
  int count = 0;
  int status = call(cuda, "cuInit", 0U);
  if (status == 0) status = call(cuda, "cuDeviceGetCount", &count);
  if (status != 0 && status != kNoDevice) return fmt::format("!the NVIDIA driver fails with CUDA error {}", status);
  if (count == 0) return "!the NVIDIA driver shows no GPU (see nvidia-smi and CUDA_VISIBLE_DEVICES)";

  void* nvml = dlopen(nvml_library.c_str(), RTLD_NOW);
  const bool has_nvml = call(nvml, "nvmlInit_v2") == 0;
  int version = 0;  // 1000 x major + 10 x minor.
  call(cuda, "cuDriverGetVersion", &version);
  std::string answer = fmt::format("{}\n", version / 1000);
  for (int index = 0; index < count; ++index) {
    int device = 0;
    int major = 0;
    int minor = 0;
    std::size_t total = 0;
    std::array<char, 256> name{};
    if (call(cuda, "cuDeviceGet", &device, index) != 0 ||
        call(cuda, "cuDeviceGetName", name.data(), 255, device) != 0 ||
        call(cuda, "cuDeviceGetAttribute", &major, kCapabilityMajor, device) != 0 ||
        call(cuda, "cuDeviceGetAttribute", &minor, kCapabilityMinor, device) != 0 ||
        call(cuda, "cuDeviceTotalMem_v2", &total, device) != 0) {
      return fmt::format("!the NVIDIA driver cannot describe GPU {}", index);
    }
    // NVML numbers the cards in its own way, so they are matched by their place on the bus.
    std::array<char, 64> bus{};
    void* handle = nullptr;
    NvmlMemory memory;
    const bool known = has_nvml && call(cuda, "cuDeviceGetPCIBusId", bus.data(), 63, device) == 0 &&
                       call(nvml, "nvmlDeviceGetHandleByPciBusId_v2", bus.data(), &handle) == 0 &&
                       call(nvml, "nvmlDeviceGetMemoryInfo", handle, &memory) == 0;
    const std::size_t free = known ? std::min<std::size_t>(memory.free, total) : total;
    answer += fmt::format("{} {} {} {}\n", major * 10 + minor, total, free, name.data());
  }
  return answer;
}

// False if the writer stays silent for too long.
bool read_to_end(int descriptor, std::string& text) {
  std::array<char, 4096> chunk{};
  while (true) {
    pollfd readable{descriptor, POLLIN, 0};
    const int ready = poll(&readable, 1, kPatienceSeconds * 1000);
    if (ready == 0) return false;
    const ssize_t size = ready > 0 ? read(descriptor, chunk.data(), chunk.size()) : -1;
    if (size > 0) {
      text.append(chunk.data(), size);
    } else if (size == 0 || errno != EINTR) {
      return true;
    }
  }
}

}  // namespace

GpuProbe probe_gpus(const std::string& cuda_library, const std::string& nvml_library) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw RunError("Cannot look for GPUs: " + system_error_text());
  const File reader(ends[0], "pipe");
  pid_t child = 0;
  {
    const File writer(ends[1], "pipe");
    child = fork();
    if (child < 0) throw RunError("Cannot look for GPUs: " + system_error_text());
    if (child == 0) {
      const std::string answer = ask_driver(cuda_library, nvml_library);
      _exit(write(ends[1], answer.data(), answer.size()) == std::ssize(answer) ? 0 : 1);
    }
  }

  std::string answer;
  if (!read_to_end(reader.descriptor(), answer)) {
    kill(child, SIGKILL);  // Not waited for: a process that is stuck in the driver may never die.
    throw RunError(fmt::format("The NVIDIA driver did not answer in {} s. Check nvidia-smi, or pass --device cpu.",
                               kPatienceSeconds));
  }
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
  if (answer.empty()) return {{}, "the NVIDIA driver crashed when asked for its GPUs"};
  if (answer[0] == '!') return {{}, answer.substr(1)};

  GpuProbe probe;
  std::istringstream lines(answer);
  lines >> probe.cuda_major;
  for (Gpu gpu; lines >> gpu.compute_capability >> gpu.total.count >> gpu.free.count && lines.ignore() &&
                std::getline(lines, gpu.name);) {
    probe.gpus.push_back(gpu);
  }
  return probe;
}

const GpuProbe& visible_gpus() {
  static const GpuProbe probe = probe_gpus("libcuda.so.1", "libnvidia-ml.so.1");
  return probe;
}

}  // namespace shardfit
