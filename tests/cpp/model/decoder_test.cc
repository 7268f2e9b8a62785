// The layers against fp64 autograd, on a reference that knows the tensors only by their names.
#include "model/decoder.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/tensor.h>
#include <gmock/gmock.h>

#include <cmath>
#include <map>

#include "arch/family.h"
#include "arch/rotary.h"
#include "model/planned_memory.h"

namespace shardfit {
namespace {

using Named = std::map<std::string, Tensor>;
using Passes = std::vector<std::vector<int32_t>>;  // The lengths of their rows.

constexpr int64_t kHidden = 24;
constexpr int64_t kTokens = 41;
const Passes kPasses = {{19, 1}, {5, 16}};

BlockSpec plain_block() {
  const AttentionSpec attention{
      .heads = 4, .kv_heads = 2, .head_dim = 8, .qkv = {"q", "k", "v"}, .out = "o", .rotated = 8};
  return {.hidden = kHidden,
          .norm_epsilon = 1e-5,
          .mixer = {"n1", attention},
          .feed_forward = {"n2", MlpSpec{.width = 20, .in = {"gate", "up"}, .out = "down"}}};
}

// No two of its layers are alike.
ModelSpec mixed_model() {
  ModelSpec spec{
      .hidden = kHidden, .layers = 5, .vocabulary = 64, .rotary = {plain_frequencies(100, 8)}, .layer_prefix = "l."};
  spec.embedding = {"embedding", {spec.vocabulary, kHidden}};
  set_final_norm(spec, "norm");
  spec.blocks.assign(spec.layers, plain_block());
  const std::vector<AttentionSpec*> attention = branches_of<AttentionSpec>(spec);
  const std::vector<MlpSpec*> mlp = branches_of<MlpSpec>(spec);
  for (const int layer : {1, 2, 3}) {
    attention[layer]->query_norm = "q_norm";
    attention[layer]->key_norm = "k_norm";
  }
  attention[1]->window = 6;
  spec.blocks[1].norm = NormKind::kRmsPlusOne;
  spec.blocks[1].feed_forward.scale = 0.5;

  attention[2]->norms_span_heads = true;
  spec.blocks[2].mixer.norm = spec.blocks[2].feed_forward.norm = "";
  spec.blocks[2].mixer.post_norm = "p1";
  spec.blocks[2].mixer.scale = 0.7;
  spec.blocks[2].feed_forward.post_norm = "p2";

  attention[3]->head_dim = 12;  // Two thirds of it are rotated.
  mlp[3]->width = 36;

  *attention[4] = {
      .heads = 3, .kv_heads = 3, .head_dim = 8, .qkv = {"qkv"}, .out = "o", .qkv_bias = true, .out_bias = true};
  *mlp[4] = {
      .width = 12, .in = {"in"}, .out = "down", .bias = true, .gated = false, .activation = Activation::kGeluTanh};
  spec.blocks[4].norm = NormKind::kLayer;
  spec.blocks[4].transposed = true;
  spec.blocks[4].mixer.normed_residual = 1.5;
  return spec;
}

// Adapters of unequal ranks on most matrices. Layer 1 also trains its norms.
Tuning adapters_on(const ModelSpec& spec) {
  Tuning tuning;
  int count = 0;
  for (const TensorSpec& tensor : spec.all_tensors()) {
    if (tensor.role == Role::kMatrix || !tensor.name.starts_with("l.1.")) tuning.frozen.insert(tensor.name);
    if (tensor.role == Role::kMatrix && ++count % 5 != 0) tuning.adapters[tensor.name] = {2 + count % 3, 0.8};
  }
  return tuning;
}

class Reference {
 public:
  Reference(const ModelSpec& spec, const Tuning& tuning, const Named& weights)
      : spec_(spec), tuning_(tuning), weights_(weights) {}

  Tensor row(Tensor x) {
    for (int64_t layer = 0; layer < spec_.layers; ++layer) {
      block_ = &spec_.blocks[layer];
      prefix_ = spec_.prefix_of_layer(layer);
      x = branch(block_->feed_forward, branch(block_->mixer, x));
    }
    return x;
  }

 private:
  const Tensor& weight(const std::string& name) const { return weights_.at(prefix_ + name); }

  Tensor linear(const std::vector<std::string>& modules, const Tensor& x, bool bias) const {
    std::vector<Tensor> parts;
    for (const std::string& module : modules) {
      const Tensor& flat = weight(module + ".weight");
      Tensor y = x.mm(block_->transposed ? flat.view({x.size(1), -1}) : flat.view({-1, x.size(1)}).t());
      if (const auto found = tuning_.adapters.find(prefix_ + module + ".weight"); found != tuning_.adapters.end()) {
        const Adapter adapter = found->second;
        y = y + adapter.scale * x.mm(weight(module + ".lora_A.weight").view({adapter.rank, -1}).t())
                                    .mm(weight(module + ".lora_B.weight").view({-1, adapter.rank}).t());
      }
      parts.push_back(bias ? y + weight(module + ".bias") : y);
    }
    return at::cat(parts, 1);
  }

  Tensor norm(const std::string& module, const Tensor& x) const {
    if (module.empty()) return x;
    const Tensor gain = weight(module + ".weight") + (block_->norm == NormKind::kRmsPlusOne ? 1 : 0);
    Tensor rows = x.reshape({-1, gain.numel()});
    if (block_->norm == NormKind::kLayer) rows = rows - rows.mean(1, true);
    rows = rows * (rows.square().mean(1, true) + block_->norm_epsilon).rsqrt() * gain;
    return (block_->norm == NormKind::kLayer ? rows + weight(module + ".bias") : rows).view(x.sizes());
  }

  Tensor attend(const AttentionSpec& spec, const Tensor& x) const {
    const int64_t tokens = x.size(0);
    const Tensor positions = at::arange(tokens, at::kDouble).unsqueeze(1);
    const auto heads = [&](const Tensor& y) {
      return y.reshape({tokens, -1, spec.head_dim})
          .repeat_interleave(spec.query_width() / y.size(1), 1)
          .transpose(0, 1);
    };
    const auto rotated = [&](const Tensor& y) {
      if (spec.rotated == 0) return y;
      const Tensor angles = positions * at::tensor(spec_.rotary.frequencies);
      const auto parts = y.split_with_sizes({spec.rotated / 2, spec.rotated / 2, spec.head_dim - spec.rotated}, 2);
      return at::cat({parts[0] * angles.cos() - parts[1] * angles.sin(),
                      parts[1] * angles.cos() + parts[0] * angles.sin(), parts[2]},
                     2);
    };
    const auto qkv = linear(spec.qkv, x, spec.qkv_bias)
                         .split_with_sizes({spec.query_width(), spec.key_width(), spec.key_width()}, 1);
    const Tensor scores =
        rotated(heads(norm(spec.query_norm, qkv[0]))).bmm(rotated(heads(norm(spec.key_norm, qkv[1]))).mT()) /
        std::sqrt(spec.head_dim);
    const Tensor distance = positions - positions.t();
    const Tensor hidden = (distance < 0).logical_or(distance >= (spec.window > 0 ? spec.window : tokens));
    const Tensor mixed = scores.masked_fill(hidden, -HUGE_VAL).softmax(2).bmm(heads(qkv[2]));
    return linear({spec.out}, mixed.transpose(0, 1).reshape({tokens, -1}), spec.out_bias);
  }

  Tensor feed(const MlpSpec& spec, const Tensor& x) const {
    const auto halves = linear(spec.in, x, spec.bias).split(spec.width, 1);
    const Tensor activated = spec.activation == Activation::kSilu ? at::silu(halves[0]) : at::gelu(halves[0], "tanh");
    return linear({spec.out}, spec.gated ? activated * halves[1] : activated, spec.bias);
  }

  Tensor branch(const BranchSpec& spec, const Tensor& x) const {
    const Tensor normed = norm(spec.norm, x);
    const auto* attention = spec.kind.as<AttentionSpec>();
    const Tensor y = attention != nullptr ? attend(*attention, normed) : feed(*spec.kind.as<MlpSpec>(), normed);
    return (spec.normed_residual > 0 ? normed * spec.normed_residual : x) + spec.scale * norm(spec.post_norm, y);
  }

  const ModelSpec& spec_;
  const Tuning& tuning_;
  const Named& weights_;
  const BlockSpec* block_ = nullptr;
  std::string prefix_;
};

class Layers : public testing::Test {
 protected:
  void set_up(ModelSpec spec, Tuning tuning) {
    at::manual_seed(1);
    at::set_num_threads(1);
    spec_ = std::move(spec);
    tuning_ = std::move(tuning);
    layout_ = lay_out(spec_, 1, tuning_);
    for (const Group& group : layout_.trained.groups) trained_.push_back(at::randn({group.elements}) * 0.3);
    for (const Group& group : layout_.frozen.groups) frozen_.push_back(at::randn({group.elements}) * 0.3);
    x_ = at::randn({kTokens, kHidden});
    d_y_ = at::randn({kTokens, kHidden});
    keys_ = at::randint(1 << 30, {kTokens}, at::kInt);
  }

  Batch batch_of(const Passes& passes) const {
    Batch batch;
    for (const std::vector<int32_t>& lengths : passes) {
      std::vector<int32_t> positions;
      std::vector<int32_t> bounds{0};
      for (const int32_t length : lengths) {
        for (int32_t position = 0; position < length; ++position) positions.push_back(position);
        bounds.push_back(bounds.back() + length);
      }
      batch.passes.push_back({.first_token = batch.tokens,
                              .tokens = bounds.back(),
                              .positions = at::tensor(positions),
                              .dropout_keys = keys_.narrow(0, batch.tokens, bounds.back()),
                              .rows = {bounds, at::tensor(bounds)}});
      batch.tokens += bounds.back();
    }
    return batch;
  }

  // The output, the input's gradient, and that of each trained tensor of the layers. It starts from blank gradients.
  Named run(int64_t kept_layers, int64_t tile, const Passes& passes = kPasses,
            const LayerWatch* watch = nullptr) const {
    const Placement placement{.limits = {kTokens, 1, 4, 21, tile}};
    const RankHardware hardware{};
    const std::unique_ptr<Backend> backend = make_cpu_backend();
    const BufferInputs inputs{
        .spec = spec_, .layout = layout_, .kind = DeviceKind::kCpu, .hardware = hardware, .longest_row = 19};
    const Memory memory(*backend, requests_for(list_buffers(inputs, placement, {.kept_layers = kept_layers})), {});
    const Decoder decoder({spec_, layout_, memory, DType::kFloat32, placement.limits, kept_layers, 0, 19, 0});
    decoder.prepare();
    const Batch batch = batch_of(passes);
    const auto weights_of = [&](Unit unit) {
      return UnitTensors{unit.trained < 0 ? Tensor() : trained_[unit.trained],
                         unit.frozen < 0 ? Tensor() : frozen_[unit.frozen]};
    };

    std::vector<Tensor> xs{x_};
    for (int64_t layer = 0; layer < spec_.layers; ++layer) {
      xs.push_back(at::full(x_.sizes(), NAN));
      for (const LayerStep& step : forward_steps(layout_, layer))
        decoder.run(step, batch, weights_of(step.unit), xs[layer], xs.back(), watch);
    }
    Named results{{"y", xs.back()}, {"d_x", d_y_.clone()}};
    for (int64_t layer = spec_.layers - 1; layer >= 0; --layer) {
      for (const LayerStep& step : backward_steps(layout_, layer)) {
        UnitTensors unit = weights_of(step.unit);
        unit.gradient = at::full(unit.trained.sizes(), NAN);
        unit.blank = true;
        decoder.run(step, batch, unit, xs[layer], results["d_x"], watch);
        EXPECT_TRUE(unit.gradient.isfinite().all().item<bool>()) << "the gaps of layer " << layer;
        for (const Segment& segment : layout_.trained.groups[step.unit.trained].segments) {
          results[segment.name] = unit.gradient.narrow(0, segment.offset, segment.elements);
        }
      }
    }
    return results;
  }

  Named by_autograd() const {
    Named weights;
    const auto add = [&](const GroupSet& set, const std::vector<Tensor>& flats) {
      for (std::size_t group = 0; group < flats.size(); ++group) {
        for (const Segment& segment : set.groups[group].segments) {
          weights[segment.name] =
              flats[group].narrow(0, segment.offset, segment.elements).to(at::kDouble).requires_grad_();
        }
      }
    };
    add(layout_.trained, trained_);
    add(layout_.frozen, frozen_);
    const Tensor x = x_.to(at::kDouble).requires_grad_();
    std::vector<Tensor> rows;
    for (const Tensor& row : x.split_with_sizes({19, 1, 5, 16}))
      rows.push_back(Reference(spec_, tuning_, weights).row(row));
    const Tensor y = at::cat(rows);
    y.backward(d_y_.to(at::kDouble));
    Named results{{"y", y.detach()}, {"d_x", x.grad()}};
    for (const auto& [name, weight] : weights) {
      if (name.starts_with("l.") && !tuning_.frozen.contains(name)) results[name] = weight.grad();
    }
    return results;
  }

  void expect_in_every_layout(const Named& wanted) const {
    for (const int64_t kept : {0, 2, 5}) {
      for (const int64_t tile : {0, 1, 8}) {
        const Named got = run(kept, tile);
        ASSERT_EQ(got.size(), wanted.size());
        for (const auto& [name, values] : wanted) {
          const auto largest = values.abs().max().item<double>();
          EXPECT_LE((got.at(name) - values).abs().max().item<double>(), 2e-5 * largest)
              << name << " with " << kept << " layers kept, in tiles of " << tile;
        }
      }
    }
  }

  ModelSpec spec_;
  Tuning tuning_;
  ModelLayout layout_;
  std::vector<Tensor> trained_;
  std::vector<Tensor> frozen_;
  Tensor x_;
  Tensor d_y_;
  Tensor keys_;
};

TEST_F(Layers, UnequalBlocksAgreeWithAutogradWhateverIsKeptOrTiled) {
  set_up(mixed_model(), {});
  expect_in_every_layout(by_autograd());
}

TEST_F(Layers, SoDoTheirAdapters) {
  set_up(mixed_model(), adapters_on(mixed_model()));
  expect_in_every_layout(by_autograd());
}

TEST_F(Layers, DropoutActsAndDoesNotDependOnWhatIsKeptOrTiled) {
  ModelSpec spec = mixed_model();
  for (BlockSpec& block : spec.blocks) block.mixer.dropout = block.feed_forward.dropout = 0.1;
  for (AttentionSpec* attention : branches_of<AttentionSpec>(spec)) attention->dropout = 0.1;
  Tuning tuning = adapters_on(spec);
  tuning.dropout = 0.1;
  set_up(spec, tuning);
  const Named kept = run(spec.layers, 0);
  expect_in_every_layout(kept);
  EXPECT_GT((kept.at("y") - by_autograd().at("y")).abs().max().item<double>(), 0.1);
}

TEST_F(Layers, ASweepWithoutRowsGivesGradientsOfZero) {
  set_up(mixed_model(), {});
  for (const auto& [name, gradient] : run(2, 8, {})) {
    EXPECT_TRUE(!name.starts_with("l.") || gradient.eq(0).all().item<bool>()) << name;
  }
}

TEST_F(Layers, TheDiagnosisIsShownEveryTokenOnceEachWayInTheOrderOfComputing) {
  ModelSpec spec = mixed_model();
  spec.blocks.resize(spec.layers = 1);
  set_up(spec, {});
  std::array<std::map<int, std::pair<std::string, int64_t>>, 2> seen;  // By way and station: the name, and the tokens.
  int way = 0;
  const LayerWatch watch = [&](int station, const char* name, const Tensor& values, int64_t first_token) {
    auto& [label, tokens] = seen.at(way)[station];
    EXPECT_EQ(first_token, tokens) << name;
    label = name;
    tokens += values.size(0);
    if (label == "the output") ++way;
  };
  run(0, 8, kPasses, &watch);
  std::vector<std::string> names;
  for (const auto& stations : seen) {
    for (const auto& [station, shown] : stations) {
      names.push_back(shown.first);
      EXPECT_EQ(shown.second, kTokens) << shown.first;
    }
  }
  EXPECT_THAT(names,
              testing::ElementsAre("the query, key and value projection", "the attention", "the sum after attention",
                                   "the MLP's first projection", "the MLP's activation", "the output",
                                   "the MLP's first projection", "the query, key and value projection", "the input"));
}

}  // namespace
}  // namespace shardfit
