#include "ops/packed_kernels.h"

#include <algorithm>
#include <limits>

#include "ops/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/packed_kernels.cc"
#include <hwy/foreach_target.h>

#include "ops/simd_inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardfit::ops::kernels::HWY_NAMESPACE {
namespace {

// The 4-bit codes of a block's elements from `i` on, one in each lane. Eight share a word.
HWY_INLINE Ints nibbles_at(const std::uint8_t* codes, int64_t i) {
  static_assert(kLanes <= 16);
  const auto word = [codes](int64_t element) SHARDFIT_VECTOR_BODY {
    int32_t bits = 0;
    std::memcpy(&bits, codes + element / 8 * 4, sizeof bits);
    return splat_int(bits);
  };
  const Ints places = hn::Iota(IntTag(), kLanes < 8 ? static_cast<int32_t>(i % 8) : 0);
  Ints words = word(i);
  if constexpr (kLanes > 8) words = hn::IfThenElse(hn::Lt(places, splat_int(8)), words, word(i + 8));
  const Ints shifts = hn::ShiftLeft<2>(hn::Xor(hn::And(places, splat_int(7)), splat_int(1)));
  return hn::And(hn::Shr(words, shifts), splat_int(15));
}

// The sixteen scaled values stay in registers, and a code picks its own by a shuffle.
template <class T>
HWY_INLINE void unpack_nibbles(T* to, const std::uint8_t* codes, int64_t n, float scale, const float* values) {
  constexpr int kParts = 16 / kLanes;
  Floats scaled[kParts];
  SHARDFIT_UNROLLED for (int j = 0; j < kParts; ++j) scaled[j] = hn::Mul(load_whole(values + j * kLanes), splat(scale));
  for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
    const Ints nibbles = nibbles_at(codes, i);
    const auto lanes = hn::IndicesFromVec(FloatTag(), hn::And(nibbles, splat_int(kLanes - 1)));
    Floats result = hn::TableLookupLanes(scaled[0], lanes);
    SHARDFIT_UNROLLED for (int j = 1; j < kParts; ++j) {
      const auto is_here = hn::RebindMask(FloatTag(), hn::Gt(nibbles, splat_int(j * kLanes - 1)));
      result = hn::IfThenElse(is_here, hn::TableLookupLanes(scaled[j], lanes), result);
    }
    store(result, to + i, count);
  });
}

template <class T>
HWY_INLINE void unpack_bytes(T* to, const std::uint8_t* codes, int64_t n, float scale) {
  for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
    std::int8_t bytes[kLanes] = {};
    std::memcpy(bytes, codes + i, count);
    const Ints whole = hn::PromoteTo(IntTag(), hn::LoadU(hn::Rebind<std::int8_t, IntTag>(), bytes));
    store(hn::Mul(hn::Mul(hn::ConvertTo(FloatTag(), whole), splat(scale)), splat(kInt8Step)), to + i, count);
  });
}

// Plain loads look a table of this size up as fast as a gather does.
template <int kStride>
void widen(float* to, const std::uint8_t* codes, int64_t n, float scale, const ByteCode& code) {
  SHARDFIT_UNROLLED for (int64_t i = 0; i < n; ++i) to[i] = code.values[codes[kStride * i]];
  for_each_vector(n, [&](int64_t i, int64_t count)
                         SHARDFIT_VECTOR_BODY { store(hn::Mul(load(to + i, count), splat(scale)), to + i, count); });
}

template <class T>
void unpack(void* to, const std::uint8_t* records, int64_t n, const Format& given) {
  const Format format = given;  // A copy, which the stores cannot alias.
  const float* values = four_bit_values(format.code).data();
  const ByteCode& nested = signed_code();
  float scales[kByteBlock];
  for (int64_t first = 0; first < n; records += format.record_size().count) {
    float offset = 0;
    std::memcpy(scales, records, sizeof(float));
    if (format.nested) {
      std::memcpy(&offset, records + sizeof(float), sizeof offset);
      widen<1>(scales, records + 2 * sizeof(float), kByteBlock, scales[0], nested);
    }
    const std::uint8_t* codes = records + format.header_size().count;
    for (int64_t block = 0; block < format.record_blocks() && first < n; ++block) {
      const int64_t count = std::min(format.block, n - first);
      if (format.code == Code::kInt8) {
        unpack_bytes(static_cast<T*>(to) + first, codes, count, scales[block]);
      } else {
        unpack_nibbles(static_cast<T*>(to) + first, codes, count, scales[block] + offset, values);
      }
      first += count;
      codes += format.block_size().count;
    }
  }
}

float largest_magnitude(const float* values, int64_t n) {
  Floats largest = splat(0);
  for_each_vector(n, [&](int64_t i, int64_t count)
                         SHARDFIT_VECTOR_BODY { largest = hn::Max(largest, hn::Abs(load(values + i, count))); });
  return hn::GetLane(hn::MaxOfLanes(FloatTag(), largest));
}

void pack_nibbles(std::uint8_t* codes, const float* values, int64_t n, float factor, const FourBitBorders& given) {
  const FourBitBorders code = given;  // A copy, which the stores cannot alias.
  constexpr int64_t kAtOnce = 64;
  int32_t places[kAtOnce];
  for (int64_t first = 0; first < n; first += kAtOnce) {
    const int64_t size = std::min(kAtOnce, n - first);
    for_each_vector(size, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats number = hn::Mul(load(values + first + i, count), splat(factor));
      Ints below = splat_int(0);
      SHARDFIT_UNROLLED for (int j = 0; j < 15; ++j) {  // A mask is -1 where it holds.
        below = hn::Sub(below, bits_of(hn::VecFromMask(FloatTag(), hn::Lt(splat(code.borders[j]), number))));
      }
      hn::StoreU(below, IntTag(), places + i);
    });
    for (int64_t i = 0; i < size; i += 2) *codes++ = code.codes[places[i]] << 4 | code.codes[places[i + 1]];
  }
}

void pack_bytes(std::uint8_t* codes, const float* values, int64_t n, float factor) {
  const hn::Rebind<std::int8_t, IntTag> byte_tag;
  for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
    std::int8_t bytes[kLanes];
    hn::StoreU(hn::DemoteTo(byte_tag, hn::NearestInt(hn::Mul(load(values + i, count), splat(factor)))), byte_tag,
               bytes);
    std::memcpy(codes + i, bytes, count);
  });
}

float narrow_moment(std::uint8_t* codes, const float* from, int64_t n, const ByteCode& code) {
  const float scale = largest_magnitude(from, n);
  const Floats inverse = splat(1 / std::max(scale, std::numeric_limits<float>::min()));
  int32_t levels[kByteBlock];
  for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
    const Floats number = hn::Min(hn::Max(hn::Mul(load(from + i, count), inverse), splat(-1)), splat(1));
    const Floats level = hn::MulAdd(hn::Add(number, splat(1)), splat(ByteCode::kHalfSpan), splat(0.5F));
    // The mask keeps even a NaN inside the table.
    hn::StoreU(hn::And(hn::ConvertTo(IntTag(), level), splat_int(ByteCode::kLevels - 1)), IntTag(), levels + i);
  });
  SHARDFIT_UNROLLED for (int64_t i = 0; i < n; ++i) codes[2 * i] = code.nearest[levels[i]];
  return scale;
}

PackedKernels packed_table(DType type) {
  return with_element(type, [](auto element) HWY_ATTR {
    return PackedKernels{
        unpack<decltype(element)>, largest_magnitude, pack_nibbles, pack_bytes, widen<2>, narrow_moment};
  });
}

}  // namespace
}  // namespace shardfit::ops::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardfit::ops::kernels {

HWY_EXPORT(packed_table);

PackedKernels packed_kernels(DType unpacked) { return HWY_DYNAMIC_DISPATCH(packed_table)(unpacked); }

}  // namespace shardfit::ops::kernels
#endif
