// The types of elements in weight files.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

#include "weights/tensor_entry.h"

namespace shardfit {

struct NumberType {
  std::string_view name;     // In a safetensors header.
  std::string_view storage;  // In a torch file. Empty: those do not hold it.
  int64_t width;             // Bytes.
  std::optional<DType> dtype = {};
};

inline constexpr std::array<NumberType, 11> kNumberTypes = {{{"F32", "torch.FloatStorage", 4, DType::kFloat32},
                                                             {"BF16", "torch.BFloat16Storage", 2, DType::kBFloat16},
                                                             {"F16", "torch.HalfStorage", 2, DType::kFloat16},
                                                             {"F64", "torch.DoubleStorage", 8},
                                                             {"F8_E4M3", "", 1},
                                                             {"I64", "torch.LongStorage", 8},
                                                             {"I32", "torch.IntStorage", 4},
                                                             {"I16", "torch.ShortStorage", 2},
                                                             {"I8", "torch.CharStorage", 1},
                                                             {"U8", "torch.ByteStorage", 1},
                                                             {"BOOL", "torch.BoolStorage", 1}}};

// By `name` or by `storage`. Null for any other type.
inline const NumberType* find_number_type(std::string_view NumberType::*spelling, std::string_view text) {
  const auto* type = std::ranges::find(kNumberTypes, text, spelling);
  return text.empty() || type == kNumberTypes.end() ? nullptr : type;
}

inline const NumberType& number_type(DType type) {
  return *std::ranges::find(kNumberTypes, std::optional(type), &NumberType::dtype);
}

// `name` is as in a safetensors header, whichever file the entry is from.
inline bool has_type(const TensorEntry& entry, std::string_view name) {
  const NumberType* stored = find_number_type(&NumberType::storage, entry.type_name);
  return (stored == nullptr ? std::string_view(entry.type_name) : stored->name) == name;
}

}  // namespace shardfit
