// The three forms of each op of ops/packed.h, and their entries.
#include "ops/packed.h"

#include <ATen/Parallel.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>

#include <bit>
#include <cstring>
#include <limits>
#include <map>
#include <mutex>

#include "base/error.h"
#include "ops/cpu.h"
#include "ops/dispatch.h"
#include "ops/fused_launch.h"
#include "ops/fused_packed_arguments.h"
#include "ops/kernels.h"
#include "ops/packed_kernels.h"
#include "ops/portable.h"

namespace shardfit::ops {
namespace {

// The tables of base/codes.h in a device's memory: 130 KiB.
struct CodeBook {
  struct Byte {
    Tensor values;
    Tensor nearest;
  };
  Tensor nf4;
  Tensor fp4;
  Byte with_sign;
  Byte without_sign;

  const Tensor& four_bit(Code code) const { return code == Code::kNf4 ? nf4 : fp4; }
};

const CodeBook& code_book(at::Device device) {
  static std::mutex mutex;
  static auto& books = *new std::map<std::pair<at::DeviceType, int>, CodeBook>;  // At exit the driver may be gone.
  const std::lock_guard lock(mutex);
  CodeBook& book = books[{device.type(), device.index()}];
  if (book.nf4.defined()) return book;
  const auto copy = [device]<class T, std::size_t N>(const std::array<T, N>& table) {
    return at::from_blob(const_cast<T*>(table.data()), {int64_t{N}}, c10::CppTypeToScalarType<T>::value).to(device);
  };
  book = {copy(four_bit_values(Code::kNf4)),
          copy(four_bit_values(Code::kFp4)),
          {copy(signed_code().values), copy(signed_code().nearest)},
          {copy(unsigned_code().values), copy(unsigned_code().nearest)}};
  return book;
}

// ---- Portable

Tensor looked_up(const Tensor& table, const Tensor& indices) {
  return table.index_select(0, indices.to(at::kInt).reshape(-1)).view(indices.sizes());
}

// In rows of `width`, the last of which is filled up with zeros.
Tensor in_rows(const Tensor& flat, int64_t width) {
  const int64_t missing = round_up(flat.numel(), width) - flat.numel();
  return (missing == 0 ? flat : at::constant_pad_nd(flat, {0, missing})).view({-1, width});
}

void portable_unpack(const Tensor& to, const Tensor& records, const Format& format) {
  const CodeBook& book = code_book(to.device());
  const int64_t header = format.header_size().count;
  const int64_t at_once = round_up(kPortableSliceElements, format.record_elements());
  for (int64_t first = 0; first < to.numel(); first += at_once) {
    const int64_t count = std::min(at_once, to.numel() - first);
    const Tensor rows =
        in_rows(records.narrow(0, format.size(first).count, format.size(count).count), format.record_size().count);
    const Tensor floats = rows.view(at::kFloat);
    Tensor scales = floats.narrow(1, 0, 1);
    if (format.nested) {
      scales = looked_up(book.with_sign.values, rows.slice(1, 8, header)).mul_(scales).add_(floats.narrow(1, 1, 1));
    }
    const Tensor codes = rows.slice(1, header);
    Tensor values;
    if (format.code == Code::kInt8) {
      values = codes.view(at::kChar).narrow(1, 0, format.block).mul(scales).mul_(kInt8Step);
    } else {
      const Tensor nibbles = at::stack({codes.bitwise_right_shift(4), codes.bitwise_and(15)}, -1);
      values = looked_up(book.four_bit(format.code), nibbles).view({-1, format.block}).mul_(scales.reshape({-1, 1}));
    }
    to.narrow(0, first, count).copy_(values.reshape(-1).narrow(0, 0, count));
  }
}

// Moment 0 or 1.
Tensor widened(const NarrowMoments& moments, int which, const CodeBook::Byte& code) {
  const Tensor codes = moments.codes.view({-1, 2}).select(1, which).contiguous();
  const Tensor scales = moments.scales.view({-1, 2}).narrow(1, which, 1);
  return looked_up(code.values, in_rows(codes, kByteBlock)).mul_(scales).view(-1).narrow(0, 0, codes.numel());
}

void narrow_into(const NarrowMoments& moments, int which, const Tensor& values, const CodeBook::Byte& code) {
  const Tensor blocks = in_rows(values, kByteBlock);
  const Tensor scales = moments.scales.view({-1, 2}).narrow(1, which, 1).copy_(blocks.abs().amax(1, /*keepdim=*/true));
  const Tensor inverses = scales.clamp_min(std::numeric_limits<float>::min()).reciprocal_();
  const Tensor levels = blocks.mul(inverses).nan_to_num_().clamp_(-1, 1).add_(1).mul_(ByteCode::kHalfSpan).add_(0.5);
  moments.codes.view({-1, 2}).select(1, which).copy_(
      looked_up(code.nearest, levels.view(-1).narrow(0, 0, values.numel())));
}

void portable_adamw_8bit(const Tensor& rounded, const Tensor& weights, const NarrowMoments& moments,
                         const Tensor& gradient, const AdamStep& step) {
  const CodeBook& book = code_book(weights.device());
  for (int64_t at = 0; at < weights.numel(); at += kPortableSliceElements) {
    const int64_t count = std::min(kPortableSliceElements, weights.numel() - at);
    const NarrowMoments part{moments.codes.narrow(0, 2 * at, 2 * count),
                             moments.scales.narrow(0, 2 * at / kByteBlock, 2 * ceil_div(count, kByteBlock))};
    const Tensor m = widened(part, 0, book.with_sign);
    const Tensor v = widened(part, 1, book.without_sign);
    portable::kForm.adamw(weights.narrow(0, at, count), m, v, gradient.narrow(0, at, count), step);
    narrow_into(part, 0, m, book.with_sign);
    narrow_into(part, 1, v, book.without_sign);
  }
  if (rounded.defined()) rounded.copy_(weights);
}

// ---- Tuned for CPUs

constexpr int64_t kThreadGrain = 16384;  // The fewest elements that are worth a thread.

void cpu_unpack(const Tensor& to, const Tensor& records, const Format& format) {
  const auto unpack = kernels::packed_kernels(dtype_of(to)).unpack;
  const cpu::Elements values(to);
  const auto* bytes = records.const_data_ptr<std::uint8_t>();
  const int64_t each = format.record_elements();
  at::parallel_for(0, ceil_div(to.numel(), each), ceil_div(kThreadGrain, each), [&](int64_t begin, int64_t end) {
    unpack(values[begin * each], bytes + (format.record_size() * begin).count,
           std::min(end * each, to.numel()) - begin * each, format);
  });
}

// A block's moments are fp32 only in the L1 cache, where the loop of fp32 AdamW updates them.
void cpu_adamw_8bit(const Tensor& rounded, const Tensor& weights, const NarrowMoments& moments, const Tensor& gradient,
                    const AdamStep& step) {
  const kernels::AdamFactors factors = factors_of(step);
  const kernels::PackedKernels packed = kernels::packed_kernels();
  const auto update = kernels::flat_kernels(dtype_of(gradient)).adamw;
  const Tensor& copy = rounded.defined() ? rounded : weights;
  const auto convert = rounded.defined() ? kernels::pair_kernels(dtype_of(copy), DType::kFloat32).convert : nullptr;
  const cpu::Elements g(gradient), copies(copy);
  auto* w = weights.data_ptr<float>();
  auto* codes = moments.codes.data_ptr<std::uint8_t>();
  auto* scales = moments.scales.data_ptr<float>();
  const ByteCode& with_sign = signed_code();
  const ByteCode& without_sign = unsigned_code();
  const int64_t elements = weights.numel();
  at::parallel_for(0, ceil_div(elements, kByteBlock), kThreadGrain / kByteBlock, [&](int64_t begin, int64_t end) {
    std::array<float, kByteBlock> m{}, v{};
    for (int64_t block = begin; block < end; ++block) {
      const int64_t at = block * kByteBlock;
      const int64_t n = std::min(kByteBlock, elements - at);
      packed.widen_moment(m.data(), codes + 2 * at, n, scales[2 * block], with_sign);
      packed.widen_moment(v.data(), codes + 2 * at + 1, n, scales[2 * block + 1], without_sign);
      update(w + at, m.data(), v.data(), g[at], n, factors);
      scales[2 * block] = packed.narrow_moment(codes + 2 * at, m.data(), n, with_sign);
      scales[2 * block + 1] = packed.narrow_moment(codes + 2 * at + 1, v.data(), n, without_sign);
      if (convert != nullptr) convert(copies[at], w + at, n);
    }
  });
}

// ---- Fused for GPUs

void fused_unpack(const Tensor& to, const Tensor& records, const Format& format) {
  const CodeBook& book = code_book(to.device());
  fused::launch(
      to, fused::thread_for_each(ceil_div(to.numel(), fused::kUnpackedAtOnce)),
      fused::Unpack{.to = to.data_ptr(),
                    .records = records.const_data_ptr<std::uint8_t>(),
                    .values = format.code == Code::kInt8 ? nullptr : book.four_bit(format.code).const_data_ptr<float>(),
                    .nested_values = format.nested ? book.with_sign.values.const_data_ptr<float>() : nullptr,
                    .count = to.numel(),
                    .block = format.block,
                    .record_shift = std::countr_zero(static_cast<std::uint64_t>(format.record_blocks())),
                    .header_bytes = format.header_size().count,
                    .block_bytes = format.block_size().count,
                    .int8_step = kInt8Step});
}

void fused_adamw_8bit(const Tensor& rounded, const Tensor& weights, const NarrowMoments& moments,
                      const Tensor& gradient, const AdamStep& step) {
  static_assert(fused::kMomentBlock == kByteBlock);
  const CodeBook& book = code_book(weights.device());
  const auto tables = [](const CodeBook::Byte& code) {
    return fused::MomentCode{code.values.const_data_ptr<float>(), code.nearest.const_data_ptr<std::uint8_t>()};
  };
  const bool to_fp16 = has_type(rounded, {at::kHalf});
  fused::launch(gradient, fused::thread_for_each(ceil_div(weights.numel(), kByteBlock) * fused::kWarp),
                fused::AdamW8Bit{.weights = weights.data_ptr<float>(),
                                 .codes = moments.codes.data_ptr<std::uint8_t>(),
                                 .scales = moments.scales.data_ptr<float>(),
                                 .first = tables(book.with_sign),
                                 .second = tables(book.without_sign),
                                 .gradient = gradient.const_data_ptr(),
                                 .as_bf16 = to_fp16 ? nullptr : fused::address_or_null(rounded),
                                 .as_fp16 = to_fp16 ? rounded.data_ptr() : nullptr,
                                 .count = weights.numel(),
                                 .factors = factors_of(step),
                                 .half_span = ByteCode::kHalfSpan});
}

// ---- Packing

// Returns the block's scale. Each rounding is bitsandbytes'.
float pack_block(std::uint8_t* codes, std::span<const float> block, const Format& format,
                 const kernels::PackedKernels& kernels) {
  const float scale = kernels.largest_magnitude(block.data(), std::ssize(block));
  if (format.code == Code::kInt8) {
    kernels.pack_bytes(codes, block.data(), std::ssize(block), 1 / std::max(scale, 1e-36F) * 127);
    return scale;
  }
  const float divisor = std::max(scale, 1e-38F);
  const FourBitBorders& borders = four_bit_borders(format.code);
  if (std::ssize(block) == format.block) {
    kernels.pack_nibbles(codes, block.data(), format.block, 1 / divisor, borders);
    return scale;
  }
  std::vector<float> tail(round_up(std::ssize(block), 2));
  std::ranges::transform(block, tail.begin(), [divisor](float value) { return value / divisor; });
  kernels.pack_nibbles(codes, tail.data(), std::ssize(tail), 1, borders);
  return divisor;
}

}  // namespace

void upload_codes(at::Device device) { code_book(device); }

void unpack(const Tensor& to, const Tensor& records, const Format& format) {
  const auto form = pick("unpack", {&to, &records}, portable_unpack, cpu_unpack, fused_unpack);
  SHARDFIT_ASSERT(format.packed() && is_real(to) && to.dim() == 1 && to.is_contiguous());
  SHARDFIT_ASSERT(format.code == Code::kInt8 ? !format.nested : format.block % 32 == 0);
  SHARDFIT_ASSERT(is(records, at::kByte, {format.size(to.numel()).count}) && records.storage_offset() % 4 == 0);
  if (to.numel() > 0) form(to, records, format);
}

void adamw_8bit(const Tensor& rounded, const Tensor& weights, const NarrowMoments& moments, const Tensor& gradient,
                const AdamStep& step) {
  const auto form = pick("adamw_8bit", {&weights, &rounded, &moments.codes, &moments.scales, &gradient},
                         portable_adamw_8bit, cpu_adamw_8bit, fused_adamw_8bit);
  const int64_t n = weights.numel();
  SHARDFIT_ASSERT(is(weights, at::kFloat, {n}) && (is_like(gradient, weights) || is(gradient, at::kBFloat16, {n})));
  SHARDFIT_ASSERT(!rounded.defined() || is(rounded, at::kBFloat16, {n}) || is(rounded, at::kHalf, {n}));
  SHARDFIT_ASSERT(is(moments.codes, at::kByte, {2 * n}) &&
                  is(moments.scales, at::kFloat, {2 * ceil_div(n, kByteBlock)}));
  SHARDFIT_ASSERT(step.step >= 1);
  if (n > 0) form(rounded, weights, moments, gradient, step);
}

void block_scales(std::span<float> scales, std::span<const float> values, int64_t block) {
  SHARDFIT_ASSERT(std::ssize(scales) == ceil_div(std::ssize(values), block));
  const auto largest = kernels::packed_kernels().largest_magnitude;
  for (int64_t i = 0; i < std::ssize(scales); ++i) {
    scales[i] = largest(&values[i * block], std::min(block, std::ssize(values) - i * block));
  }
}

void pack(std::uint8_t* records, std::span<const float> values, const Format& format, float mean_scale) {
  const kernels::PackedKernels kernels = kernels::packed_kernels();
  std::memset(records, 0, format.size(std::ssize(values)).count);
  std::array<float, kByteBlock> room{};
  for (; !values.empty(); records += format.record_size().count) {
    const std::span scales(room.data(), std::min(format.record_blocks(), ceil_div(std::ssize(values), format.block)));
    std::uint8_t* codes = records + format.header_size().count;
    for (float& scale : scales) {
      const std::span block = values.first(std::min(format.block, std::ssize(values)));
      scale = pack_block(codes, block, format, kernels);
      values = values.subspan(block.size());
      codes += format.block_size().count;
    }
    if (format.nested) {
      for (float& scale : scales) scale -= mean_scale;
      scales[0] = signed_code().narrow(scales, records + 2 * sizeof(float));
      std::memcpy(records + sizeof(float), &mean_scale, sizeof(float));
    }
    std::memcpy(records, scales.data(), sizeof(float));
  }
}

}  // namespace shardfit::ops
