// The ops of a decoder block and of the loss, but for attention.
#include <ATen/ops/randperm.h>

#include <numbers>

#include "ops/harness.h"
#include "ops/product_kernels.h"

namespace shardfit::ops::test {
namespace {

class LayerOps : public OpTest {};
INSTANTIATE_TEST_SUITE_P(, LayerOps, testing::ValuesIn(variants()), testing::PrintToStringParamName());

// Rows and widths: empty, below a vector, around one, and enough for two threads and several blocks.
constexpr std::array<std::pair<int64_t, int64_t>, 8> kShapes{
    {{0, 8}, {3, 0}, {1, 1}, {2, 7}, {5, 16}, {3, 33}, {2, 1100}, {301, 131}}};

TEST_P(LayerOps, MatmulTakesEveryLayoutAndSumsInFp32) {
  // From the ninth on they cross the edge of a tile, a block of the depth or a panel, in one or more dimensions.
  const std::vector<std::array<int64_t, 3>> shapes{
      {0, 3, 2},        {2, 0, 3},       {2, 3, 0},      {1, 1, 1},      {1, 9, 5},      {5, 1, 9},
      {9, 5, 1},        {17, 33, 7},     {200, 196, 8},  {197, 8, 203},  {7, 390, 200},  {1025, 3, 5},
      {3, 2050, 5},     {2, 1027, 1029}, {1025, 67, 66}, {65, 2050, 67}, {65, 66, 1031}, {1161, 130, 9},
      {13, 1283, 1161}, {8, 101, 128},   {4, 67, 131},   {96, 50, 8},    {31, 700, 450}};
  // A slice of a wider matrix, or the transpose of one.
  const auto laid_out = [&](const Tensor& x, bool transposed) {
    const Tensor stored = transposed ? x.t() : x;
    const Tensor view = garbage({stored.size(0), stored.size(1) + 3}, x.scalar_type()).narrow(1, 1, stored.size(1));
    return transposed ? view.copy_(stored).t() : view.copy_(stored);
  };
  for (const auto& shape : shapes) {
    const int64_t m = shape[0], k = shape[1], n = shape[2];
    const Tensor a = random({m, k}), b = random({k, n}), start = random({m, n});
    const Tensor unscaled = a.to(at::kDouble).mm(b.to(at::kDouble));
    for (int layout = 0; layout < 4; ++layout) {
      const double scale = (layout + m) % 2 == 0 ? 1 : 0.75;
      const Tensor product = unscaled * scale;
      SCOPED_TRACE(testing::Message() << m << 'x' << k << 'x' << n << ", layout " << layout);
      const auto run = [&] {
        const Tensor left = laid_out(a, (layout & 1) != 0), right = laid_out(b, (layout & 2) != 0);
        Tensors outs{laid_out(garbage({m, n}), false), laid_out(start, layout == 3),
                     laid_out(garbage({m, n}, at::kFloat), layout == 1), place(start.to(at::kFloat))};
        for (int i = 0; i < 4; ++i) {
          matmul(outs[i], left, right, i % 2 == 0 ? Into::kReplace : Into::kAdd, scale);
        }
        return outs;
      };
      const Tensors exact{product, product + start, product, product + start};
      expect_results(run, exact);
      if (a.scalar_type() != at::kBFloat16 || !kernels::has_bf16_instructions()) continue;
      kernels::use_bf16_instructions(false);
      expect_results(run, exact);
      kernels::use_bf16_instructions(true);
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

TEST_P(LayerOps, AMatmulIntoAColumnSliceLeavesTheOtherColumnsAlone) {
  for (const int64_t depth : {8, 70}) {
    for (const Into into : {Into::kReplace, Into::kAdd}) {
      const Tensor start = random({67, 90}), a = place(random({67, depth})), out = place(start);
      matmul(out.narrow(1, 8, 69), a, place(random({69, depth})).t(), into);
      EXPECT_TRUE(out.cpu().slice(1, 0, 8).equal(start.slice(1, 0, 8)));
      EXPECT_TRUE(out.cpu().slice(1, 77).equal(start.slice(1, 77)));
    }
  }
}

TEST_P(LayerOps, EveryNormAgreesWithAutograd) {
  constexpr double kEpsilon = 0.05;  // Large enough to show.
  for (const NormKind kind : {NormKind::kRms, NormKind::kRmsPlusOne, NormKind::kLayer}) {
    for (const auto& [rows, width] : kShapes) {
      SCOPED_TRACE(testing::Message() << "kind " << static_cast<int>(kind) << ", " << rows << 'x' << width);
      const bool layer = kind == NormKind::kLayer;
      const Tensor x = random({rows, width}) + 2, weight = random({width}), bias = random({width});
      const Tensor d_y = random({rows, width}), d_x = random({rows, width}), start = at::randn({width});
      const Tensor exact_x = leaf(x), exact_weight = leaf(weight), exact_bias = leaf(bias);
      const Tensor in = layer ? exact_x - exact_x.mean(1, true) : exact_x;
      const Tensor gain = exact_weight + (kind == NormKind::kRmsPlusOne ? 1 : 0);
      const Tensor y = in / (in.square().mean(1, true) + kEpsilon).sqrt() * gain + exact_bias * (layer ? 1 : 0);
      y.backward(d_y.to(at::kDouble));
      const auto run = [&] {
        const Norm settings{kind, kEpsilon, place(weight), layer ? place(bias) : Tensor()};
        Tensors results{garbage(x.sizes()), place(d_x), place(start), place(start), place(d_x)};
        norm(results[0], place(x), settings);
        norm_backward(results[1], results[2], layer ? results[3] : Tensor(), place(d_y), place(x), settings);
        norm_backward(results[4], Tensor(), Tensor(), place(d_y), place(x), settings);  // Frozen weights.
        return results;
      };
      const Tensor want_d_x = exact_x.grad() + d_x;
      expect_results(run, {y, want_d_x, exact_weight.grad() + start, exact_bias.grad() + start, want_d_x});
    }
  }
}

TEST_P(LayerOps, RotaryAgreesWithAutogradAndLeavesTheRestAlone) {
  constexpr int64_t kRotated = 3;
  // Tokens, head size, first rotated dimension, rotated dimensions.
  const std::vector<std::array<int64_t, 4>> cases{{0, 8, 0, 8},     {1, 2, 0, 2},   {5, 22, 0, 22}, {200, 64, 0, 64},
                                                  {5, 128, 64, 64}, {4, 53, 3, 42}, {3, 16, 0, 8}};
  for (const auto& sizes : cases) {
    for (const bool pairs : {false, true}) {
      const int64_t tokens = sizes[0], d = sizes[1], first = sizes[2], r = sizes[3];
      SCOPED_TRACE(testing::Message() << r << " of " << d << (pairs ? " in pairs" : " in halves"));
      const Tensor qkv = random({tokens, 4 * d}), d_y = random({tokens, 4 * d});
      const Tensor angles = at::randn({9, r / 2}) * 3, table = at::cat({angles.cos(), angles.sin()}, 1);
      const Tensor positions = at::randint(9, {tokens}, at::kInt);
      const Tensors turn = table.index_select(0, positions).to(at::kDouble).unsqueeze(1).split(r / 2, 2);
      const auto member = [&](const Tensor& of, int64_t which) {
        const Tensor heads = of.view({tokens, 4, d}).narrow(1, 0, kRotated);
        return pairs ? heads.slice(2, first + which, first + r, 2) : heads.narrow(2, first + which * r / 2, r / 2);
      };
      const Tensor x = leaf(qkv), y = x.clone();
      member(y, 0).copy_(member(x, 0) * turn[0] - member(x, 1) * turn[1]);
      member(y, 1).copy_(member(x, 1) * turn[0] + member(x, 0) * turn[1]);
      y.backward(d_y.to(at::kDouble));
      const auto run = [&] {
        Tensors results{place(qkv), place(d_y)};
        rotary(results[0], {kRotated, d, first, pairs}, place(table), place(positions), false);
        rotary(results[1], {kRotated, d, first, pairs}, place(table), place(positions), true);
        return results;
      };
      expect_results(run, {y, x.grad()});
    }
  }
}

TEST_P(LayerOps, EveryActivationAgreesWithAutogradAlsoWhereExpOverflows) {
  const auto expect_autograd = [&](const Tensor& input, const Tensor& d_y, Activation f) {
    const int64_t width = d_y.size(1);
    const Tensor x = leaf(input), gate = x.narrow(1, 0, width);
    const Tensor gelu = 0.5 * gate * (1 + (std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * gate.pow(3))).tanh());
    const Tensor value = f == Activation::kGeluTanh ? gelu
                         : f == Activation::kGelu   ? 0.5 * gate * (-gate / std::numbers::sqrt2).erfc()
                                                    : gate * (gate * (f == Activation::kSilu ? 1 : 1.702)).sigmoid();
    const Tensor y = x.size(1) > width ? value * x.narrow(1, width, width) : value;
    y.backward(d_y.to(at::kDouble));
    const auto run = [&] {
      Tensors results{garbage(d_y.sizes()), place(input), place(d_y)};
      activate(results[0], results[1], f);
      activate_backward(results[1], results[2], f);
      return results;
    };
    expect_results(run, {y, x.grad(), y}, {.of_each = 2});  // The portable form rounds an intermediate.
  };
  for (const Activation f : {Activation::kSilu, Activation::kGeluTanh, Activation::kGelu, Activation::kQuickGelu}) {
    for (const auto& [rows, width] : kShapes) {
      for (const double deviation : {2, 100}) {
        SCOPED_TRACE(testing::Message() << "function " << static_cast<int>(f) << ", " << rows << 'x' << width);
        const Tensor gate = random({rows, width}, deviation);
        expect_autograd(gate, random({rows, width}), f);
        expect_autograd(at::cat({gate, random({rows, width})}, 1), random({rows, width}), f);
      }
    }
  }
}

TEST_P(LayerOps, DropoutDrawsTheSameMaskInEveryFormAndPacking) {
  for (const auto& shape : kShapes) {
    const int64_t rows = shape.first, width = shape.second;
    const Tensor x = random({rows, width}), start = random({rows, width}), keys = random_keys(rows);
    const Tensor order = at::randperm(rows, at::kLong);
    const Tensor y = x.to(at::kDouble) * dropout_mask({0.3, keys, 7}, width);
    const auto run = [&] {
      Tensors results{garbage(x.sizes()), place(start), place(x.index_select(0, order)), garbage(x.sizes()),
                      place(start)};
      dropout(results[0], place(x), {0.3, place(keys), 7}, Into::kReplace);
      dropout(results[1], place(x), {0.3, place(keys), 7}, Into::kAdd);
      dropout(results[2], results[2], {0.3, place(keys.index_select(0, order)), 7}, Into::kReplace);
      dropout(results[3], place(x), {0.3, Tensor(), 7}, Into::kReplace);  // Evaluation has no keys.
      dropout(results[4], place(x), {}, Into::kAdd);
      return results;
    };
    expect_results(run, {y, y + start, y.index_select(0, order), x, x.to(at::kDouble) + start});
  }
}

// Each figure is a mean of n independent draws, and may be five of its standard deviations off.
TEST(Dropout, DropsAtItsRateAndIndependentlyAcrossSitesTokensAndColumns) {
  constexpr int64_t kSide = 1024;
  at::manual_seed(1);
  use_portable_form_on_cpu(false);
  // Keys that merely count up are the hardest on the hash.
  for (const Tensor& keys : {random_keys(kSide), at::arange(kSide, at::kInt)}) {
    for (const double p : {0.05, 0.5, 0.9}) {
      const auto standardised = [&](std::uint32_t site) {
        const Tensor x = at::full({kSide, kSide}, 1.0F);
        dropout(x, x, {p, keys, site}, Into::kReplace);
        return (x.eq(0).to(at::kDouble) - p) / std::sqrt(p * (1 - p));
      };
      const Tensor z = standardised(0);
      EXPECT_NEAR(z.mean().item<double>(), 0, 5.0 / kSide) << p;
      for (const Tensor& other : {standardised(1), standardised(256), z.roll(1, 0), z.roll(1, 1), z.roll(8, 1)}) {
        EXPECT_NEAR((z * other).mean().item<double>(), 0, 5.0 / kSide) << p;
      }
      for (const int64_t dim : {0, 1}) EXPECT_LT(z.mean(dim).abs().max().item<double>(), 5 / std::sqrt(kSide)) << p;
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
  Tensors tiled(const Tensor& logits, const Tensor& labels, int64_t tile_width, double scale, double cap = 0) {
    const Tensor log_sums = place(at::full(labels.sizes(), -kInfinity)), picked = garbage(labels.sizes(), at::kFloat);
    const Tensor ids = place(labels);
    Tensors tiles;
    for (const Tensor& tile : logits.split(tile_width, 1)) tiles.push_back(place(tile));
    for (int64_t i = 0; i < std::ssize(tiles); ++i) cross_entropy_tile(log_sums, picked, tiles[i], ids, i * tile_width);
    const Tensor total = (log_sums.to(at::kDouble) - picked).sum().view({1}) + 1;
    for (int64_t i = 0; i < std::ssize(tiles); ++i)
      cross_entropy_backward(tiles[i], log_sums, ids, i * tile_width, scale, cap);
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

TEST_P(Loss, WeighsEachTargetsGradient) {
  const Tensor logits = random({9, 37}, 4), labels = at::randint(37, {9}, at::kInt), weights = at::randn({9});
  const Tensor x = leaf(logits);
  (-x.log_softmax(1).gather(1, labels.to(at::kLong).unsqueeze(1)).squeeze(1) * weights * 0.5).sum().backward();
  const auto run = [&] {
    const Tensor tile = place(logits);
    cross_entropy_backward(tile, place(x.detach().logsumexp(1).to(at::kFloat)), place(labels), 0, 0.5, 0,
                           place(weights));
    return Tensors{tile};
  };
  expect_results(run, {x.grad()});
}

TEST_P(Loss, FindsTheArgmaxAmongTiesAndSumsTheLogits) {
  constexpr int64_t kTargets = 200, kIds = 45, kTile = 19;
  const Tensor logits = random({kTargets, kIds}).round().clamp_max(2), best = logits.to(at::kFloat).argmax(1);
  const Tensor last_best = kIds - 1 - logits.to(at::kFloat).flip(1).argmax(1);
  for (const Tensor& labels : {best, last_best, at::randint(kIds, {kTargets}, at::kLong)}) {
    const Tensor log_sums = place(at::full({kTargets}, -kInfinity)), rivals = place(at::full({kTargets}, -kInfinity));
    const Tensor picked = garbage({kTargets}, at::kFloat), totals = place(at::zeros({kTargets}));
    for (int64_t first = 0; first < kIds; first += kTile) {
      cross_entropy_tile(log_sums, picked, place(logits.slice(1, first, first + kTile)), place(labels.to(at::kInt)),
                         first, rivals, totals);
    }
    EXPECT_TRUE(picked.ge(rivals).cpu().equal(labels.eq(best)));
    EXPECT_TRUE(totals.cpu().equal(logits.to(at::kFloat).sum(1)));
  }
}

TEST_P(Loss, AgreesWithAutogradHoweverTheVocabularyIsCut) {
  for (const auto& [targets, ids] : kShapes) {
    if (ids == 0) continue;
    for (const int64_t tile_width : {ids, ceil_div(ids, 3)}) {
      SCOPED_TRACE(testing::Message() << targets << 'x' << ids << " in tiles of " << tile_width);
      expect_autograd(random({targets, ids}, 4), at::randint(ids, {targets}, at::kInt), tile_width);
    }
  }
}

TEST_P(Loss, TheSoftCapAndItsGradientAgreeWithAutograd) {
  constexpr double kCap = 5;
  for (const auto& shape : kShapes) {
    if (shape.second == 0) continue;
    const Tensor logits = random({shape.first, shape.second}, 6),
                 capped = (logits.to(at::kDouble) / kCap).tanh() * kCap;
    const auto cap = [&] {
      const Tensor x = place(logits);
      soft_cap(x, kCap);
      return Tensors{x};
    };
    expect_results(cap, {capped});

    // The loss sees the capped logits as they were rounded, so the reference starts from what gives just those.
    const Tensor rounded = capped.clamp(-4.9, 4.9).to(type()),
                 x = leaf((rounded.to(at::kDouble) / kCap).atanh() * kCap);
    const Tensor labels = at::randint(shape.second, {shape.first}, at::kInt);
    const Tensor loss = -((x / kCap).tanh() * kCap).log_softmax(1).gather(1, labels.to(at::kLong).unsqueeze(1)).sum();
    loss.backward();
    expect_results([&] { return tiled(rounded, labels, ceil_div(shape.second, 3), 1, kCap); },
                   {loss.view({1}) + 1, x.grad()});
  }
}

TEST_P(Loss, TheSoftCapKeepsNaNAndBoundsInfinity) {
  const Tensor x = place(at::tensor({kNaN, kInfinity, -kInfinity, 0.0}).to(type()));
  soft_cap(x, 30);
  EXPECT_TRUE(x[0].isnan().item<bool>());
  EXPECT_TRUE(is_close(x.slice(0, 1), at::tensor({30.0, -30.0, 0.0})));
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
      Tensors results{place(x), place(x), place(x)};
      for (const bool pairs : {false, true}) {
        rotary(results[pairs ? 1 : 0], {1, 38, 0, pairs}, place(at::randn({1, 38})), place(at::zeros({1}, at::kInt)),
               false);
      }
      dropout(results[2], results[2], {0.9, place(random_keys(1))}, Into::kReplace);
      for (const Activation f : {Activation::kSilu, Activation::kGeluTanh}) {
        const Tensor y = garbage({1, 19}), d_x = place(x), d_y = place(random({1, 19}));
        activate(y, place(x), f);
        activate_backward(d_x, d_y, f);
        results.insert(results.end(), {y, d_x, d_y});
      }
      for (const Norm& settings : {Norm{NormKind::kRms, 1e-5, weight}, Norm{NormKind::kLayer, 1e-5, weight, weight}}) {
        norm(results.emplace_back(garbage({1, 38})), place(x), settings);
        for (const bool bad_upstream : {false, true}) {
          const Tensor d_x = place(good), d_weight = place(at::zeros({38}));
          norm_backward(d_x, d_weight, Tensor(), place(bad_upstream ? x : good), place(bad_upstream ? good : x),
                        settings);
          results.insert(results.end(), {d_x, d_weight});
        }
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
