// The cases of ops/packed.h.
#include <ATen/ops/empty.h>

#include <array>

#include "base/codes.h"
#include "doctor/op_cases.h"
#include "ops/packed.h"

namespace shardfit {
namespace {

void unpack_case(Trial& trial, const ops::Form& /*form*/, int64_t tokens, int64_t width) {
  const int64_t elements = tokens * width;
  for (const Format& format :
       {Format{Code::kNf4, kFourBitBlock, true}, {Code::kFp4, kFourBitBlock}, {Code::kInt8, width}}) {
    const Tensor weights = trial.values({elements}, at::kFloat).cpu();
    const Tensor records = at::empty({format.size(elements).count}, at::kByte);
    ops::pack(records.data_ptr<std::uint8_t>(), {weights.const_data_ptr<float>(), static_cast<std::size_t>(elements)},
              format, /*mean_scale=*/1.9F);
    const Tensor unpacked = trial.values({elements});
    ops::unpack(unpacked, records.to(trial.setup().device), format);
    trial.expect(unpacked);
  }
}

// fp32 on the CPU, [2, elements]: both moments, and the scale of each.
std::pair<Tensor, Tensor> decoded(const ops::NarrowMoments& moments) {
  const Tensor codes = moments.codes.cpu();
  const Tensor scales = moments.scales.cpu();
  const int64_t elements = codes.numel() / 2;
  const Tensor values = at::empty({2, elements}, at::kFloat);
  const Tensor largest = at::empty({2, elements}, at::kFloat);
  const auto* code = codes.const_data_ptr<std::uint8_t>();
  const auto* scale = scales.const_data_ptr<float>();
  auto* next_value = values.data_ptr<float>();
  auto* next_largest = largest.data_ptr<float>();
  for (const int which : {0, 1}) {
    const ByteCode& table = which == 0 ? signed_code() : unsigned_code();
    for (int64_t i = 0; i < elements; ++i) {
      *next_largest = scale[i / kByteBlock * 2 + which];
      *next_value++ = table.values[code[2 * i + which]] * *next_largest++;
    }
  }
  return {values, largest};
}

// Two forms may round a moment to neighbouring codes, so each is held against the moment before its rounding.
void adamw_8bit_case(Trial& trial, const ops::Form& /*form*/, int64_t tokens, int64_t width) {
  constexpr double kHalfAStep = 0.0072;  // Between the largest codes.
  const ops::AdamStep& step = kTrialStep;
  const int64_t elements = tokens * width;
  for (const at::ScalarType type : trial.variants().gradients) {
    const Tensor weights = trial.values({elements}, at::kFloat);
    const Tensor gradient = trial.values({elements}, type);
    const Tensor rounded = trial.values({elements}, trial.setup().compute == at::kHalf ? at::kHalf : at::kBFloat16);
    const ops::NarrowMoments moments{trial.indices(2 * elements, 256).to(at::kByte),
                                     trial.values({2 * ceil_div(elements, kByteBlock)}, at::kFloat).add(2.5)};
    const Tensor exact = decoded(moments).first;
    const Tensor scaled = gradient.cpu().to(at::kFloat).mul(step.gradient_scale);
    exact[0].lerp_(scaled, 1 - step.beta1);
    exact[1].lerp_(scaled.square(), 1 - step.beta2);

    ops::adamw_8bit(rounded, weights, moments, gradient, step);
    const auto [values, largest] = decoded(moments);
    trial.expect(weights, Accuracy::kFloat32);
    trial.expect(moments.scales, Accuracy::kFloat32);
    trial.expect(values.sub(exact).abs().le(largest.mul(kHalfAStep)), Accuracy::kExact);
    trial.expect(rounded.eq(weights.to(rounded.scalar_type())), Accuracy::kExact);
  }
}

}  // namespace

std::span<const OpCase> packed_cases() {
  static constexpr std::array kPackedCases{
      OpCase{"unpack", unpack_case, nullptr, [](const OpUse& job) { return !job.tuning.packed.empty(); }},
      OpCase{"adamw_8bit", adamw_8bit_case, &Variants::backward,
             [](const OpUse& job) { return job.tuning.narrow_moments; }}};
  return kPackedCases;
}

}  // namespace shardfit
