// The ops on packed state, against the plain loops of base/codes.h. tests/python/test_quantization.py holds the bytes
// against bitsandbytes' own.
#include "ops/packed.h"

#include "base/codes.h"
#include "ops/harness.h"

namespace shardfit::ops::test {
namespace {

std::span<float> span_of(const Tensor& floats) {
  return {floats.data_ptr<float>(), static_cast<std::size_t>(floats.numel())};
}

Tensor records_of(const Tensor& weights, const Format& format) {
  const Tensor scales = at::zeros({ceil_div(weights.numel(), format.block)});
  block_scales(span_of(scales), span_of(weights), format.block);
  Tensor records = at::zeros({format.size(weights.numel()).count}, at::kByte);
  pack(records.data_ptr<std::uint8_t>(), span_of(weights), format, scales.mean().item<float>());
  return records;
}

class Packed : public OpTest {
 protected:
  // In whole words, so that the copy is aligned.
  Tensor place_records(const Tensor& records) { return place(records.view(at::kInt)).view(at::kByte); }
};
INSTANTIATE_TEST_SUITE_P(, Packed, testing::ValuesIn(variants()), testing::PrintToStringParamName());

TEST_P(Packed, UnpackingGivesThePlainLoopsBitsAndEachWeightIsWithinHalfAStep) {
  struct Case {
    Format format;
    int64_t elements;
    double half_step;  // Of the widest, as a share of the largest weight, with room for a nested scale's own error.
  };
  for (const auto& [format, elements, half_step] :
       {Case{{Code::kNf4, 64, true}, 2 * 16384 + 64 * 3 + 5, 0.16}, Case{{Code::kNf4, 64}, 1, 0.16},
        Case{{Code::kFp4, 128}, 1001, 0.17}, Case{{Code::kFp4, 32, true}, 8192, 0.18},
        Case{{Code::kInt8, 37}, int64_t{37} * 11, 0.004}}) {
    SCOPED_TRACE(name_of(format));
    const Tensor weights = at::randn({elements});
    weights.narrow(0, 0, elements / 4).zero_();
    const Tensor records = records_of(weights, format);
    const Tensor plain = at::zeros({elements});
    unpack_elements(format, records.const_data_ptr<std::uint8_t>(), 0, span_of(plain));
    EXPECT_LE((plain - weights).abs().max().item<double>(), half_step * weights.abs().max().item<double>());

    const Tensor unpacked = garbage({elements});
    unpack(unpacked, place_records(records), format);
    if (GetParam().form == "cuda_fused") {  // It may round a nested scale once, not twice.
      EXPECT_TRUE(is_close(unpacked, plain));
    } else {
      EXPECT_TRUE(unpacked.cpu().equal(plain.to(type())));
    }
  }
}

// Both moments, [2, elements].
Tensor widened(const Tensor& codes, const Tensor& scales) {
  Tensor moments = at::zeros({2, codes.numel() / 2});
  const auto* code = codes.const_data_ptr<std::uint8_t>();
  const auto* scale = scales.const_data_ptr<float>();
  float* next = moments.data_ptr<float>();
  for (const int which : {0, 1}) {
    for (int64_t i = 0; i < moments.size(1); ++i) {
      *next++ = (which == 0 ? signed_code() : unsigned_code()).values[code[2 * i + which]] *
                scale[i / kByteBlock * 2 + which];
    }
  }
  return moments;
}

TEST_P(Packed, AdamWMovesByTheUnroundedMomentsAndKeepsThemWithinHalfAStep) {
  constexpr int64_t kElements = 9 * kByteBlock + 77;
  const at::ScalarType gradient_type = type() == at::kBFloat16 ? at::kBFloat16 : at::kFloat;
  const Tensor weights = place(at::randn({kElements}));
  const NarrowMoments moments{place(at::zeros({2 * kElements}, at::kByte)), place(at::zeros({20}))};
  const Tensor rounded = type() == at::kFloat ? Tensor() : garbage({kElements});
  for (int64_t number = 1; number <= 3; ++number) {
    const Tensor gradient = at::randn({kElements}).to(gradient_type);
    gradient.narrow(0, kByteBlock, kByteBlock).zero_();  // A block whose scales stay 0.
    const Tensor before = widened(moments.codes.cpu(), moments.scales.cpu()).to(at::kDouble);
    const Tensor g = gradient.to(at::kDouble) * 0.5;
    const Tensor m = 0.9 * before[0] + 0.1 * g;
    const Tensor v = 0.99 * before[1] + 0.01 * g * g;
    const auto steps = static_cast<double>(number);
    const Tensor wanted = weights.cpu().to(at::kDouble) * (1 - 0.01 * 0.1) -
                          0.01 * m / (1 - std::pow(0.9, steps)) / ((v / (1 - std::pow(0.99, steps))).sqrt() + 1e-6);

    adamw_8bit(rounded, weights, moments, place(gradient),
               {.learning_rate = 0.01,
                .beta1 = 0.9,
                .beta2 = 0.99,
                .epsilon = 1e-6,
                .weight_decay = 0.1,
                .gradient_scale = 0.5,
                .step = number});
    EXPECT_TRUE(is_close(weights, wanted));
    EXPECT_TRUE(!rounded.defined() || rounded.equal(weights.to(type())));
    const Tensor after = widened(moments.codes.cpu(), moments.scales.cpu());
    for (int64_t first = 0; first < kElements; first += kByteBlock) {
      const auto block = [first](const Tensor& all) { return all.slice(0, first, first + kByteBlock); };
      const auto largest = [](const Tensor& all) { return all.abs().max().item<double>(); };
      EXPECT_LE(largest(block(after[0] - m)), 0.0071 * largest(block(m)));
      EXPECT_LE(largest(block(after[1] - v)), 0.0036 * largest(block(v)));
    }
  }
}

}  // namespace
}  // namespace shardfit::ops::test
