// Element types and kinds of memory, for code that does not see libtorch.
#pragma once

#include <string_view>

#include "base/units.h"

namespace shardfit {

enum class DType { kFloat32, kBFloat16, kFloat16 };

constexpr Bytes size_of(DType type) { return {type == DType::kFloat32 ? 4 : 2}; }

constexpr std::string_view name_of(DType type) {
  return type == DType::kFloat32 ? "fp32" : type == DType::kBFloat16 ? "bf16" : "fp16";
}

enum class DeviceKind { kCpu, kCuda };

constexpr std::string_view name_of(DeviceKind kind) { return kind == DeviceKind::kCpu ? "cpu" : "cuda"; }

// Where bytes live, fastest first. On a CPU the device tier is an arena of RAM.
enum class Tier { kDevice, kHost, kDisk };

constexpr std::string_view name_of(Tier tier) {
  return tier == Tier::kDevice ? "device" : tier == Tier::kHost ? "host" : "disk";
}

}  // namespace shardfit
