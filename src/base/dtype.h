// Element types and kinds of memory, for code that does not see libtorch.
#pragma once

#include <stdexcept>
#include <string_view>

#include "base/units.h"

namespace shardfit {

enum class DType { kFloat32, kBFloat16, kFloat16 };

// These have no default, so that a new type does not compile until it is listed.
constexpr Bytes size_of(DType type) {
  switch (type) {
    case DType::kFloat32:
      return {4};
    case DType::kBFloat16:
    case DType::kFloat16:
      return {2};
  }
  throw std::invalid_argument("not a DType");
}

constexpr std::string_view name_of(DType type) {
  switch (type) {
    case DType::kFloat32:
      return "fp32";
    case DType::kBFloat16:
      return "bf16";
    case DType::kFloat16:
      return "fp16";
  }
  throw std::invalid_argument("not a DType");
}

enum class DeviceKind { kCpu, kCuda };

constexpr std::string_view name_of(DeviceKind kind) { return kind == DeviceKind::kCpu ? "cpu" : "cuda"; }

// Where bytes live, fastest first. On a CPU the device tier is an arena of RAM.
enum class Tier { kDevice, kHost, kDisk };

constexpr std::string_view name_of(Tier tier) {
  return tier == Tier::kDevice ? "device" : tier == Tier::kHost ? "host" : "disk";
}

}  // namespace shardfit
