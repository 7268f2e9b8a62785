// How a stored tensor's bytes stand for its elements. The packed formats have bitsandbytes' codes and scales.
//
// A packed tensor is a run of records, each of which decodes by itself. A record is a header and then codes:
//   plain scales    the fp32 scale of its one block
//   nested scales   an fp32 factor, an fp32 offset, and a signed code for each of its 256 blocks, whose scale is
//                   the code's value * factor + offset
// Of two 4-bit codes in a byte the first is the high one. The last record ends with its last block.
#pragma once

#include <string>

#include "base/dtype.h"

namespace shardfit {

enum class Code { kPlain, kNf4, kFp4, kInt8 };

constexpr int64_t kFourBitBlock = 64;  // Elements, unless a checkpoint says otherwise.
constexpr int64_t kByteBlock = 256;    // The values that share a scale in a ByteCode: nested scales, or moments.

struct Format {
  Code code = Code::kPlain;
  int64_t block = 0;             // The elements that share a scale. With 4 bits a multiple of 32; with int8 a row.
  bool nested = false;           // Double quantisation, with 4 bits only.
  DType type = DType::kFloat32;  // Of plain elements.

  constexpr bool packed() const { return code != Code::kPlain; }
  constexpr int64_t record_blocks() const { return nested ? kByteBlock : 1; }
  constexpr int64_t record_elements() const { return record_blocks() * block; }
  constexpr Bytes header_size() const { return {nested ? 8 + kByteBlock : 4}; }
  constexpr Bytes block_size() const { return {code == Code::kInt8 ? round_up(block, 4) : block / 2}; }
  constexpr Bytes record_size() const { return header_size() + block_size() * record_blocks(); }

  constexpr Bytes size(int64_t elements) const {
    if (!packed()) return size_of(type) * elements;
    return header_size() * ceil_div(elements, record_elements()) + block_size() * ceil_div(elements, block);
  }

  friend bool operator==(const Format&, const Format&) = default;
};

std::string name_of(const Format& format);  // "NF4 with double quantisation", "int8", "bf16"

}  // namespace shardfit
