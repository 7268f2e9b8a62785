// The ops of a gated DeltaNet, against autograd on the definitions: a token at a time, and a row at a time.
#include <ATen/ops/conv1d.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/stack.h>

#include <numeric>

#include "ops/allocation_probe.h"
#include "ops/convolution.h"
#include "ops/delta_rule.h"
#include "ops/gates.h"
#include "ops/harness.h"

namespace shardfit::ops::test {
namespace {

using Lengths = std::vector<int64_t>;

int64_t total_of(const Lengths& lengths) { return std::accumulate(lengths.begin(), lengths.end(), int64_t{0}); }

struct DeltaCase {
  DeltaShape shape;
  Lengths lengths;
  double fastest = -1;  // The last head's log rate. The first one's is so low that a state outlasts many chunks.
};

// Of one row. Leaves the last state in `state`.
Tensor recurrence(const Tensor& qkv, const Tensor& inputs, const Tensor& weights, const DeltaShape& shape,
                  Tensor& state) {
  const Tensors parts = qkv.split_with_sizes({shape.keys_width(), shape.keys_width(), shape.values_width()}, 1);
  const auto unit = [&](const Tensor& x) {
    const Tensor heads = x.unflatten(1, {shape.key_heads, -1}).repeat_interleave(shape.sharers(), 1);
    return (heads / (heads.square().sum(2, true) + 1e-6).sqrt()).unsqueeze(3);
  };
  const Tensors q = (unit(parts[0]) / std::sqrt(shape.key_dim)).unbind(), k = unit(parts[1]).unbind();
  const Tensors v = parts[2].unflatten(1, {shape.value_heads, 1, -1}).unbind();
  const Tensors gates = inputs.unflatten(1, {2, -1, 1, 1}).unbind(1);
  const Tensors beta = gates[0].sigmoid().unbind();
  const Tensors decay =
      (-weights[0].view({-1, 1, 1}).exp() * at::softplus(gates[1] + weights[1].view({-1, 1, 1}))).exp().unbind();
  Tensors out(q.size());
  for (std::size_t t = 0; t < q.size(); ++t) {
    state = state * decay[t];
    state = state + k[t] * (beta[t] * (v[t] - (state * k[t]).sum(1, true)));
    out[t] = (state * q[t]).sum(1).flatten();
  }
  return at::stack(out);
}

class DeltaOps : public OpTest {
 protected:
  PackedRows rows_of(const Lengths& lengths) {
    PackedRows rows{.bounds = {0}};
    for (const int64_t length : lengths) rows.bounds.push_back(rows.bounds.back() + static_cast<int32_t>(length));
    rows.device_bounds = place(at::tensor(rows.bounds, at::kInt));
    return rows;
  }

  // As a column slice of a wider matrix.
  Tensor place_among_others(const Tensor& x) {
    return place(at::cat({random({x.size(0), 3}), x, random({x.size(0), 5})}, 1)).narrow(1, 3, x.size(1));
  }

  static Tensor gate_weights(const DeltaCase& one) {
    const int64_t heads = one.shape.value_heads;
    return at::stack({at::linspace(-5, one.fastest, heads), at::randn({heads})}).to(type());
  }

  // On a GPU the factors of a 16-bit type's products are TF32, whose digits are fp16's. A result passes through
  // several.
  static Roundings of_chunks() {
    const bool tf32 = GetParam().form == "emulated" || GetParam().form == "cuda_fused";
    return {.of_largest = !tf32 || type() == at::kFloat ? 0.0 : type() == at::kHalf ? 4.0 : 0.5};
  }

  // Returns the gradient of the log rates, and autograd's.
  std::array<Tensor, 2> expect_autograd(const DeltaCase& one) {
    const DeltaShape& shape = one.shape;
    const int64_t tokens = total_of(one.lengths);
    const Tensor qkv = random({tokens, shape.channels()}), inputs = random({tokens, 2 * shape.value_heads}, 2);
    const Tensor weights = gate_weights(one), d_out = random({tokens, shape.values_width()});
    const Tensor exact_qkv = leaf(qkv), exact_inputs = leaf(inputs), exact_weights = leaf(weights);
    const Tensors of_rows = exact_qkv.split_with_sizes(one.lengths), gates = exact_inputs.split_with_sizes(one.lengths);
    Tensors outs(of_rows.size());
    for (std::size_t row = 0; row < of_rows.size(); ++row) {
      Tensor state = at::zeros({shape.value_heads, shape.key_dim, shape.value_dim}, at::kDouble);
      outs[row] = recurrence(of_rows[row], gates[row], exact_weights, shape, state);
    }
    const Tensor out = at::cat(outs);
    out.backward(d_out.to(at::kDouble));

    const PackedRows rows = rows_of(one.lengths);
    const DeltaGates placed{place_among_others(inputs), place(weights[0]), place(weights[1])};
    const Tensor got = garbage(out.sizes()), d_qkv = place(qkv), d_weights = place(at::zeros(weights.sizes()));
    delta_rule(got, d_qkv, placed, rows, shape);
    delta_rule_backward(d_qkv, placed, d_weights[0], d_weights[1], place(d_out), rows, shape);
    EXPECT_TRUE(is_close(got, out, of_chunks()));
    EXPECT_TRUE(is_close(d_qkv, exact_qkv.grad(), of_chunks()));
    EXPECT_TRUE(is_close(placed.inputs, exact_inputs.grad(), of_chunks()));
    EXPECT_TRUE(is_close(d_weights.to(type()), exact_weights.grad(), of_chunks()));
    return {d_weights[0].cpu(), exact_weights.grad()[0]};
  }
};
INSTANTIATE_TEST_SUITE_P(, DeltaOps, testing::ValuesIn(variants()), testing::PrintToStringParamName());

TEST_P(DeltaOps, PackedRowsGiveWhatTheRecurrenceGivesForEachAlone) {
  const bool wide = type() == at::kFloat;
  expect_autograd({{1, 2, 16, 24}, wide ? Lengths{1, 63, 64, 65, 300} : Lengths{1, 65, 130}});
}

// Heads that fill no vector, and heads of several squares of a GPU's products.
TEST_P(DeltaOps, HeadsOfAnySizeAgreeWithTheRecurrence) {
  expect_autograd({{2, 6, 5, 3}, {7, 2}});
  expect_autograd({{1, 1, 72, 70}, {131}});
}

// With a decay of exp(-20) a token, a chunk's running sum passes -1,000, and the true gradient of the decay is tiny.
TEST_P(DeltaOps, AStrongDecayKeepsTheDigitsOfItsOwnGradient) {
  const std::array<Tensor, 2> d_log_rates = expect_autograd({{1, 2, 16, 16}, {70}, 4});
  EXPECT_NEAR(d_log_rates[0][1].item<double>() / d_log_rates[1][1].item<double>(), 1,
              type() == at::kFloat ? 1e-4 : 2e-2);
}

TEST_P(DeltaOps, ARowInPiecesGoesOnFromItsStateAndItsHistory) {
  const DeltaCase one{{1, 2, 12, 20}, {1, 1, 70, 2, 5}};
  const DeltaShape& shape = one.shape;
  const int64_t tokens = total_of(one.lengths);
  const Tensor x = place(random({tokens, shape.channels()})), taps = place(random({shape.channels(), 4}));
  const Tensor inputs = place(random({tokens, 2 * shape.value_heads})), weights = place(gate_weights(one));
  const Tensor whole = garbage(x.sizes()), qkv = garbage(x.sizes()), out = garbage({tokens, shape.values_width()});
  convolve(whole, x, taps, rows_of({tokens}));
  const Tensor state = place(at::zeros({shape.value_heads, shape.key_dim, shape.value_dim}));
  const Tensor history = place(at::zeros({3, shape.channels()}, type()));
  int64_t first = 0;
  for (const int64_t length : one.lengths) {
    const auto piece = [&](const Tensor& all) { return all.narrow(0, first, length); };
    const PackedRows row{.bounds = {0, static_cast<int32_t>(length)}};
    convolve(piece(qkv), piece(x), taps, row, history);
    delta_rule(piece(out), piece(qkv), {piece(inputs), weights[0], weights[1]}, row, shape, state);
    first += length;
  }
  EXPECT_TRUE(is_close(qkv, whole));
  const auto exact = [](const Tensor& values) { return values.cpu().to(at::kDouble); };
  Tensor last = at::zeros(state.sizes(), at::kDouble);
  EXPECT_TRUE(is_close(out, recurrence(exact(qkv), exact(inputs), exact(weights), shape, last), of_chunks()));
  EXPECT_TRUE(is_close(state.to(type()), last, of_chunks()));
}

TEST_P(DeltaOps, ANaNReachesItsOwnRowAndNoOther) {
  const DeltaShape shape{1, 1, 10, 6};
  const PackedRows rows = rows_of({70, 9, 3});
  for (const int64_t column : {int64_t{0}, shape.key_dim, shape.channels() - 1}) {
    const Tensor values = random({82, shape.channels()});
    values[2][column].fill_(kNaN);
    const Tensor qkv = place(values), out = garbage({82, shape.value_dim});
    const DeltaGates gates{place(random({82, 2})), place(random({1})), place(random({1}))};
    delta_rule(out, qkv, gates, rows, shape);
    delta_rule_backward(qkv, gates, {}, {}, place(random(out.sizes())), rows, shape);
    EXPECT_FALSE(all_finite(out[2]));
    EXPECT_FALSE(all_finite(qkv.slice(0, 0, 70)));
    for (const Tensor& result : {out, qkv, gates.inputs}) EXPECT_TRUE(all_finite(result.slice(0, 70)));
  }
}

TEST_P(DeltaOps, TheConvolutionRestartsAtEachRow) {
  const Lengths lengths{1, 2, 3, 40, 1, 17};
  for (const auto& sizes : std::vector<std::array<int64_t, 2>>{{1, 4}, {37, 2}, {600, 4}}) {
    const int64_t channels = sizes[0], taps = sizes[1];
    const Tensor x = random({total_of(lengths), channels}), weight = random({channels, taps}), d_y = random(x.sizes());
    const Tensor exact_x = leaf(x), exact_weight = leaf(weight), start = at::randn(weight.sizes());
    Tensors of_rows = exact_x.split_with_sizes(lengths);
    for (Tensor& row : of_rows) {
      const Tensor sums = at::conv1d(row.t(), exact_weight.unsqueeze(1), {}, 1, taps - 1, 1, channels);
      row = at::silu(sums.t().narrow(0, 0, row.size(0)));
    }
    const Tensor y = at::cat(of_rows);
    y.backward(d_y.to(at::kDouble));
    const auto run = [&] {
      const PackedRows rows = rows_of(lengths);
      Tensors results{garbage(x.sizes()), place_among_others(x), place(x), place(start)};
      convolve(results[0], results[1], place(weight), rows);
      convolve_backward(results[1], results[3], place(d_y), place(weight), rows);
      convolve_backward(results[2], {}, place(d_y), place(weight), rows);
      return results;
    };
    expect_results(run, {y, exact_x.grad(), exact_x.grad(), exact_weight.grad() + start}, {.of_largest = 1});
  }
}

TEST_P(DeltaOps, TheGatedNormAgreesWithAutograd) {
  constexpr double kEpsilon = 0.05;  // Large enough to show.
  for (const auto& sizes :
       std::vector<std::array<int64_t, 3>>{{0, 1, 8}, {1, 1, 1}, {70, 3, 22}, {5, 2, 128}, {2, 1, 300}}) {
    const int64_t tokens = sizes[0], heads = sizes[1], d = sizes[2];
    const Tensor x = random({tokens, heads * d}), gate = random(x.sizes(), 2), d_y = random(x.sizes());
    const Tensor weight = random({d}), start = at::randn({d});
    const Tensor exact_x = leaf(x), exact_gate = leaf(gate), exact_weight = leaf(weight);
    const Tensor by_head = exact_x.view({tokens, heads, d});
    const Tensor y =
        (by_head / (by_head.square().mean(2, true) + kEpsilon).sqrt() * exact_weight).flatten(1) * at::silu(exact_gate);
    y.backward(d_y.to(at::kDouble));
    const auto run = [&] {
      const Norm norm{NormKind::kRms, kEpsilon, place(weight)};
      Tensors results{garbage(x.sizes()), place(x), place_among_others(gate), place(start), place(d_y), place(x)};
      gated_norm(results[0], results[1], results[2], norm);
      gated_norm_backward(results[1], results[2], results[3], results[4], norm);
      gated_norm_backward(results[5], place(gate), {}, place(d_y), norm);
      return results;
    };
    expect_results(run, {y, exact_x.grad(), exact_gate.grad(), exact_weight.grad() + start, y, exact_x.grad()});
  }
}

TEST_P(DeltaOps, TheSigmoidGateAgreesWithAutograd) {
  for (const int64_t width : {0, 1, 37, 8200}) {
    const Tensor x = random({3, width}), gate = random(x.sizes(), 30), d_y = random(x.sizes());
    const Tensor exact_x = leaf(x), exact_gate = leaf(gate);
    const Tensor y = exact_x * exact_gate.sigmoid();
    y.backward(d_y.to(at::kDouble));
    const auto run = [&] {
      Tensors results{garbage(x.sizes()), place(d_y), place(gate)};
      sigmoid_gate(results[0], place(x), results[2]);
      sigmoid_gate_backward(results[1], results[2], place(x));
      return results;
    };
    expect_results(run, {y, exact_x.grad(), exact_gate.grad()});
  }
}

TEST_P(DeltaOps, TheDeltaRuleAllocatesNoMoreThanIsPlanned) {
  if (type() != at::kFloat || GetParam().form.starts_with("cuda")) GTEST_SKIP() << "measured on the CPU, in one type";
  const DeltaShape shape{2, 2, 16, 8};
  const PackedRows rows = rows_of({1, 130, 1});
  const Tensor qkv = random({132, shape.channels()}), d_out = random({132, shape.values_width()});
  const DeltaGates gates{random({132, 4}), random({2}), random({2})};
  const int64_t peak = AllocationProbe::peak_of([&] { delta_rule_backward(qkv, gates, {}, {}, d_out, rows, shape); });
  const bool tuned = GetParam().form != "portable" && GetParam().form != "emulated";
  EXPECT_LE(peak, (tuned ? cpu_delta_temporaries(shape, 3, 130, 2) : cuda_delta_temporaries(shape, 132)).count);
}

}  // namespace
}  // namespace shardfit::ops::test
