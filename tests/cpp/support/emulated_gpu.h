// Runs the CUDA kernels of ops/fused*_kernels.h on the CPU: the same text, grids, shuffles, barriers and shared memory.
// Include it in one file of a test program.
//
// Blocks run one after another. A block's threads are fibers, each of which runs until it must wait for another, so
// one warp gets as far ahead as the barriers allow, and a missing barrier gives a wrong result. The order of threads
// and blocks is reversed from one launch to the next.
#pragma once

#include <c10/util/Half.h>
#include <ucontext.h>

#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/error.h"
#include "ops/fused_arguments.h"
#include "ops/fused_gpu.h"

namespace shardfit::ops::fused {

// ---- What CUDA gives a kernel

struct Dimension {
  unsigned x;
};
inline Dimension threadIdx, blockIdx, blockDim, gridDim;

class EmulatedBlock {
 public:
  void run(const std::function<void()>& kernel, bool reversed) {
    kernel_ = &kernel;
    const unsigned count = blockDim.x;
    const auto nth = [&](unsigned i) { return reversed ? count - 1 - i : i; };
    start(nth(0));
    if (threads_[nth(0)].waits == Waits::kDone) {  // Then no thread may wait, and none needs a stack of its own.
      may_wait_ = false;
      for (unsigned i = 1; i < count; ++i) threadIdx.x = nth(i), kernel();
      may_wait_ = true;
      return;
    }
    for (bool starting = true;; starting = false) {
      for (unsigned i = 0; i < count; i += kWarp) {  // One warp goes all the way to the next barrier, and then another.
        const unsigned first = nth(i) / kWarp * kWarp;
        for (unsigned j = i; j < i + kWarp; ++j) {
          if (!starting) resume(nth(j));
          if (starting && j > 0) start(nth(j));
        }
        while (all_wait_for(Waits::kShuffle, first, kWarp)) {
          for (unsigned t = first; t < first + kWarp; ++t) threads_[t].taken = threads_[t ^ threads_[t].distance].given;
          for (unsigned j = i; j < i + kWarp; ++j) resume(nth(j));
        }
      }
      if (all_wait_for(Waits::kDone, 0, count)) return;
      SHARDFIT_ASSERT(all_wait_for(Waits::kBarrier, 0, count));  // Or the threads have parted ways, and a GPU may hang.
    }
  }

  void barrier() { wait_for(Waits::kBarrier); }

  double shuffle(double value, unsigned distance) {
    SHARDFIT_ASSERT(distance < kWarp);
    Thread& own = threads_[threadIdx.x];
    own.given = value;
    own.distance = distance;
    wait_for(Waits::kShuffle);
    return own.taken;
  }

  static EmulatedBlock& current() {
    static const auto block = std::make_unique<EmulatedBlock>();
    return *block;
  }

 private:
  enum class Waits { kShuffle, kBarrier, kDone };

  struct Thread {
    ucontext_t context;
    Waits waits;
    unsigned distance;
    double given;
    double taken;
    std::array<char, 32 << 10> stack;
  };

  void start(unsigned index) {
    Thread& thread = threads_[index];
    getcontext(&thread.context);
    thread.context.uc_stack = {.ss_sp = thread.stack.data(), .ss_size = thread.stack.size()};
    thread.context.uc_link = &scheduler_;
    const auto body = [] {
      (*current().kernel_)();
      current().threads_[threadIdx.x].waits = Waits::kDone;
    };
    makecontext(&thread.context, +body, 0);
    resume(index);
  }

  void resume(unsigned index) {
    threadIdx.x = index;
    swapcontext(&scheduler_, &threads_[index].context);
  }

  void wait_for(Waits what) {
    SHARDFIT_ASSERT(may_wait_);
    threads_[threadIdx.x].waits = what;
    swapcontext(&threads_[threadIdx.x].context, &scheduler_);
  }

  bool all_wait_for(Waits what, unsigned first, unsigned count) const {
    for (unsigned t = first; t < first + count; ++t) {
      if (threads_[t].waits != what) return false;
    }
    return true;
  }

  const std::function<void()>* kernel_ = nullptr;
  bool may_wait_ = true;
  ucontext_t scheduler_;
  std::array<Thread, kMostThreads> threads_;
};

inline void __syncthreads() { EmulatedBlock::current().barrier(); }

template <class Value>
Value __shfl_xor_sync(unsigned members, Value value, int distance) {
  SHARDFIT_ASSERT(members == 0xffffffffU);
  return static_cast<Value>(EmulatedBlock::current().shuffle(value, distance));
}

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float fp16_to_float(unsigned short bits) { return c10::Half(bits, c10::Half::from_bits()); }
inline unsigned short float_to_fp16(float value) { return c10::Half(value).x; }

}  // namespace shardfit::ops::fused

// They build on the above.
#include "support/emulated_tensor_cores.h"
#include "support/emulated_tf32.h"

#define __shared__ static
#include <all_fused_kernels.h>
#undef __shared__

namespace shardfit::ops::fused {

class EmulatedGpu : public Gpu {
 public:
  DeviceKind memory() const override { return DeviceKind::kCpu; }
  int most_blocks() const override { return 3; }  // So that even small operands need several turns.

  void launch(const Launch& launch) override {
    static const auto kernels = by_name<SHARDFIT_ALL_FUSED_KERNELS>();
    SHARDFIT_ASSERT(launch.blocks > 0 && launch.threads > 0);
    SHARDFIT_ASSERT(launch.threads <= kMostThreads && launch.threads % kWarp == 0);
    const auto entry = kernels.at(launch.kernel);
    const std::function<void()> kernel = [&] { entry(launch); };
    const std::lock_guard lock(mutex_);
    reversed_ = !reversed_;
    gridDim.x = launch.blocks;
    blockDim.x = launch.threads;
    for (int i = 0; i < launch.blocks; ++i) {
      blockIdx.x = reversed_ ? launch.blocks - 1 - i : i;
      EmulatedBlock::current().run(kernel, reversed_);
    }
  }

 private:
  template <class Arguments>
  static void enter(const Launch& launch) {
    const auto& arguments = *static_cast<const Arguments*>(launch.arguments);
    if (launch.type == DType::kFloat32) run<float>(arguments);
    if (launch.type == DType::kBFloat16) run<BFloat16>(arguments);
    if (launch.type == DType::kFloat16) run<Float16>(arguments);
  }

  template <class... Arguments>
  static std::map<std::string, void (*)(const Launch&)> by_name() {
    return {{Arguments::kName, enter<Arguments>}...};
  }

  std::mutex mutex_;
  bool reversed_ = false;
};

}  // namespace shardfit::ops::fused
