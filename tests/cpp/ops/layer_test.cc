// The ops of a decoder block and of the loss, but for attention.
#include <ATen/ops/randperm.h>

#include "ops/harness.h"

namespace shardfit::ops::test {
namespace {

class LayerOps : public OpTest {};
INSTANTIATE_TEST_SUITE_P(, LayerOps, testing::ValuesIn(variants()), testing::PrintToStringParamName());

// Rows and widths: empty, below a vector, around one, and enough for two threads and several blocks.
constexpr std::array<std::pair<int64_t, int64_t>, 8> kShapes{
    {{0, 8}, {3, 0}, {1, 1}, {2, 7}, {5, 16}, {3, 33}, {2, 1100}, {301, 131}}};

TEST_P(LayerOps, MatmulTakesEveryLayoutAndSumsInFp32) {
  // The last four cross a panel's edge in one or more dimensions.
  const std::vector<std::array<int64_t, 3>> shapes{{0, 3, 2},    {2, 0, 3},    {2, 3, 0},    {1, 1, 1},
                                                   {1, 9, 5},    {5, 1, 9},    {9, 5, 1},    {17, 33, 7},
                                                   {1025, 3, 5}, {3, 2050, 5}, {3, 5, 1031}, {2, 1027, 1029}};
  const Tensor scratch = at::full({kWidenElements}, kNaN, at::kFloat);
  // A slice of a wider matrix, or the transpose of one.
  const auto laid_out = [&](const Tensor& x, bool transposed) {
    const Tensor stored = transposed ? x.t() : x;
    const Tensor view = garbage({stored.size(0), stored.size(1) + 3}, x.scalar_type()).narrow(1, 1, stored.size(1));
    return transposed ? view.copy_(stored).t() : view.copy_(stored);
  };
  for (const auto& shape : shapes) {
    const int64_t m = shape[0], k = shape[1], n = shape[2];
    const Tensor a = random({m, k}), b = random({k, n}), start = random({m, n});
    const Tensor product = a.to(at::kDouble).mm(b.to(at::kDouble));
    for (int layout = 0; layout < 4; ++layout) {
      SCOPED_TRACE(testing::Message() << m << 'x' << k << 'x' << n << ", layout " << layout);
      const auto run = [&] {
        const Tensor left = laid_out(a, (layout & 1) != 0), right = laid_out(b, (layout & 2) != 0);
        Tensors outs{garbage({m, n}), laid_out(start, layout == 3), garbage({m, n}, at::kFloat),
                     place(start.to(at::kFloat))};
        for (int i = 0; i < 4; ++i) {
          matmul(outs[i], left, right, i % 2 == 0 ? Into::kReplace : Into::kAdd, left.is_cpu() ? scratch : Tensor());
        }
        return outs;
      };
      expect_results(run, {product, product + start, product, product + start});
    }
  }
}

TEST_P(LayerOps, BiasAgreesWithAutograd) {
  for (const auto& [rows, width] : kShapes) {
    const Tensor x = random({rows, width}), bias = random({width}), d_y = random({rows, width});
    const Tensor start = at::randn({width}), exact_bias = leaf(bias), y = x.to(at::kDouble) + exact_bias;
    y.backward(d_y.to(at::kDouble));
    const auto run = [&] {
      Tensors results{place(x), place(start)};
      add_bias(results[0], place(bias));
      bias_backward(results[1], place(d_y));
      return results;
    };
    expect_results(run, {y, exact_bias.grad() + start});
  }
}

TEST_P(LayerOps, RmsNormAgreesWithAutograd) {
  constexpr double kEpsilon = 0.05;  // Large enough to show.
  for (const auto& [rows, width] : kShapes) {
    SCOPED_TRACE(testing::Message() << rows << 'x' << width);
    const Tensor x = random({rows, width}), weight = random({width}), d_y = random({rows, width});
    const Tensor d_x = random({rows, width}), d_weight = at::randn({width});
    const Tensor exact_x = leaf(x), exact_weight = leaf(weight);
    const Tensor y = exact_x / (exact_x.square().mean(1, true) + kEpsilon).sqrt() * exact_weight;
    y.backward(d_y.to(at::kDouble));
    const auto run = [&] {
      Tensors results{garbage(x.sizes()), place(d_x), place(d_weight)};
      rms_norm(results[0], place(x), place(weight), kEpsilon);
      rms_norm_backward(results[1], results[2], place(d_y), place(x), place(weight), kEpsilon);
      return results;
    };
    expect_results(run, {y, exact_x.grad() + d_x, exact_weight.grad() + d_weight});
  }
}

TEST_P(LayerOps, RotaryAgreesWithAutogradAndLeavesTheValuesAlone) {
  constexpr int64_t kRotated = 3;
  for (const auto& [tokens, d] : {std::pair<int64_t, int64_t>{0, 8}, {1, 2}, {5, 22}, {200, 64}}) {
    const Tensor qkv = random({tokens, 4 * d}), d_y = random({tokens, 4 * d});
    const Tensor angles = at::randn({9, d / 2}) * 3, table = at::cat({angles.cos(), angles.sin()}, 1);
    const Tensor positions = at::randint(9, {tokens}, at::kInt);
    const Tensors turn = table.index_select(0, positions).to(at::kDouble).unsqueeze(1).split(d / 2, 2);
    const Tensor x = leaf(qkv), heads = x.view({tokens, 4, d});
    const Tensors half = heads.narrow(1, 0, kRotated).split(d / 2, 2);
    const Tensor turned = at::cat({half[0] * turn[0] - half[1] * turn[1], half[1] * turn[0] + half[0] * turn[1]}, 2);
    const Tensor y = at::cat({turned, heads.narrow(1, kRotated, 1)}, 1).flatten(1);
    y.backward(d_y.to(at::kDouble));
    const auto run = [&] {
      Tensors results{place(qkv), place(d_y)};
      rotary(results[0], kRotated, place(table), place(positions), false);
      rotary(results[1], kRotated, place(table), place(positions), true);
      return results;
    };
    expect_results(run, {y, x.grad()});
  }
}

TEST_P(LayerOps, SwigluAgreesWithAutogradAlsoWhereExpOverflows) {
  for (const auto& [rows, width] : kShapes) {
    for (const double deviation : {2, 100}) {
      const Tensor gate_up = at::cat({random({rows, width}, deviation), random({rows, width})}, 1);
      const Tensor d_y = random({rows, width}), x = leaf(gate_up), gate = x.narrow(1, 0, width);
      const Tensor y = gate * gate.sigmoid() * x.narrow(1, width, width);
      y.backward(d_y.to(at::kDouble));
      const auto run = [&] {
        Tensors results{garbage(d_y.sizes()), place(gate_up), place(d_y)};
        swiglu(results[0], results[1]);
        swiglu_backward(results[1], results[2]);
        return results;
      };
      expect_results(run, {y, x.grad(), y}, {.of_each = 2});  // The portable form rounds an intermediate.
    }
  }
}

TEST_P(LayerOps, RowsAreCopiedAndAddedByIndex) {
  for (const auto& [count, width] : kShapes) {
    const int64_t rows = count + 2;
    const Tensor start = random({rows, width}), table = random({rows, width}), dense = random({count, width});
    const Tensor distinct = at::randperm(rows, at::kInt).narrow(0, 0, count);
    const Tensor repeated = at::randint(rows / 2, {count}, at::kInt);
    for (const bool index_to : {false, true}) {
      for (const bool index_from : {false, true}) {
        const Tensor from = index_from ? table : dense;
        const Tensor copied = start.to(at::kDouble), added = copied.clone();
        for (int64_t i = 0; i < count; ++i) {
          const Tensor row = from[index_from ? repeated[i].item<int64_t>() : i];
          copied[index_to ? distinct[i].item<int64_t>() : i].copy_(row);
          added[index_to ? repeated[i].item<int64_t>() : i].add_(row);
        }
        const auto run = [&] {
          Tensors results{place(start), place(start.to(at::kFloat))};
          const Tensor from_rows = index_from ? place(repeated) : Tensor();
          copy_rows(results[0], index_to ? place(distinct) : Tensor(), place(from), from_rows);
          add_rows(results[1], index_to ? place(repeated) : Tensor(), place(from), from_rows);
          return results;
        };
        expect_results(run, {copied, added}, {.of_each = 0});
      }
    }
  }
}

class Loss : public OpTest {
 protected:
  // The summed loss plus 1, and the gradient of the logits.
  Tensors tiled(const Tensor& logits, const Tensor& labels, int64_t tile_width, double scale) {
    const Tensor log_sums = place(at::full(labels.sizes(), -kInfinity)), picked = garbage(labels.sizes(), at::kFloat);
    const Tensor total = place(at::full({1}, 1, at::kDouble)), ids = place(labels);
    Tensors tiles;
    for (const Tensor& tile : logits.split(tile_width, 1)) tiles.push_back(place(tile));
    for (int64_t i = 0; i < std::ssize(tiles); ++i) cross_entropy_tile(log_sums, picked, tiles[i], ids, i * tile_width);
    add_loss(total, log_sums, picked);
    for (int64_t i = 0; i < std::ssize(tiles); ++i)
      cross_entropy_backward(tiles[i], log_sums, ids, i * tile_width, scale);
    return {total, at::cat(tiles, 1)};
  }

  void expect_autograd(const Tensor& logits, const Tensor& labels, int64_t tile_width) {
    constexpr double kScale = 0.7;
    const Tensor x = leaf(logits), loss = -x.log_softmax(1).gather(1, labels.to(at::kLong).unsqueeze(1)).sum();
    (loss * kScale).backward();
    expect_results([&] { return tiled(logits, labels, tile_width, kScale); }, {loss.view({1}) + 1, x.grad()});
  }
};
INSTANTIATE_TEST_SUITE_P(, Loss, testing::ValuesIn(variants()), testing::PrintToStringParamName());

TEST_P(Loss, AgreesWithAutogradHoweverTheVocabularyIsCut) {
  for (const auto& [targets, ids] : kShapes) {
    if (ids == 0) continue;
    for (const int64_t tile_width : {ids, ceil_div(ids, 3)}) {
      SCOPED_TRACE(testing::Message() << targets << 'x' << ids << " in tiles of " << tile_width);
      expect_autograd(random({targets, ids}, 4), at::randint(ids, {targets}, at::kInt), tile_width);
    }
  }
}

TEST_P(Loss, SurvivesLogitsFarApartAndATileOfMinusInfinity) {
  const Tensor logits = random({3, 60});
  logits[0].narrow(0, 0, 20).fill_(-kInfinity);
  logits[1].narrow(0, 20, 20).fill_(-kInfinity);
  logits[2].narrow(0, 0, 40).sub_(3000);
  expect_autograd(logits, at::tensor({25, 59, 0}, at::kInt), 20);
}

TEST_P(Loss, CountsAWholeVocabularyOfTinyProbabilities) {
  const Tensor logits = at::full({1, 150'000}, -17, type());  // Each is below half of the last place of 1.
  logits[0][0].fill_(0);
  const double loss = tiled(logits, at::zeros({1}, at::kInt), logits.size(1), 1)[0].item<double>() - 1;
  EXPECT_NEAR(loss, std::log1p(149'999 * std::exp(-17.0)), 2e-5);
}

TEST_P(Loss, IsNotFiniteIfALogitIsNaNOrInfinite) {
  for (const double bad : {kNaN, kInfinity}) {
    for (const int64_t id : {0, 5, 18, 19, 37, 40}) {
      const Tensor logits = random({1, 41});
      logits[0][id].fill_(bad);
      const Tensors results = tiled(logits, at::tensor({5}, at::kInt), 19, 1);
      EXPECT_FALSE(all_finite(results[0])) << bad << " at " << id;
      EXPECT_FALSE(all_finite(results[1])) << bad << " at " << id;
    }
  }
}

TEST_P(LayerOps, NonFiniteInputsStayNonFinite) {
  for (const double bad : {kNaN, kInfinity, -kInfinity}) {
    for (const int64_t column : {0, 17, 19, 37}) {  // In a whole vector and in the tail, of the gate and of up.
      SCOPED_TRACE(testing::Message() << bad << " at " << column);
      const Tensor good = random({1, 38}), x = good.clone(), weight = place(random({38}));
      x[0][column].fill_(bad);
      Tensors results{garbage({1, 38}), garbage({1, 19}), place(x), place(random({1, 19})), place(x)};
      rms_norm(results[0], place(x), weight, 1e-5);
      swiglu(results[1], place(x));
      swiglu_backward(results[2], results[3]);
      rotary(results[4], 1, place(at::randn({1, 38})), place(at::zeros({1}, at::kInt)), false);
      for (const bool bad_upstream : {false, true}) {
        const Tensor d_x = place(good), d_weight = place(at::zeros({38}));
        rms_norm_backward(d_x, d_weight, place(bad_upstream ? x : good), place(bad_upstream ? good : x), weight, 1e-5);
        results.insert(results.end(), {d_x, d_weight});
      }
      for (std::size_t i = 0; i < results.size(); ++i) EXPECT_FALSE(all_finite(results[i])) << "result " << i;
    }
  }
}

TEST(TunedLoss, LeavesNoDenormalGradient) {
  use_portable_form_on_cpu(false);
  const Tensor logits = at::arange(0, -200, -0.5, at::kFloat).unsqueeze(0);
  cross_entropy_backward(logits, logits.logsumexp(1), at::zeros({1}, at::kInt), 0, 1e-7);
  EXPECT_FALSE((logits.abs().lt(1e-30) & logits.ne(0)).any().item<bool>());
}

}  // namespace
}  // namespace shardfit::ops::test
