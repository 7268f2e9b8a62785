#include "model/attention.h"

#include "base/error.h"
#include "model/key_value_cache.h"
#include "ops/gates.h"
#include "ops/sinks.h"

namespace shardfit {
namespace {

class AttentionRunner : public BranchRunner {
  using Spec = AttentionSpec;

 public:
  AttentionRunner(const Spec& spec, const RotaryTables& rotary)
      : spec_(spec), table_(rotary.table_of(spec.window > 0)), growth_(rotary.query_growth()) {}

  void project(const BranchWork& work, const Tensor& normed) const override {
    const Tensor qkv = work[Spec::kHeads];
    work.forward(projected(work), normed, Spec::kQkv);
    for (const auto& [own, as_projected] : rearranged(work)) own.copy_(as_projected);
    if (spec_.fuses_norms()) {
      ops::norm_and_rotate(qkv, work[Spec::kRawQk], head_norms(work), table_, work.of_tile(work.pass.positions));
    } else {
      if (spec_.has_norms()) apply_norms(work, /*backward=*/false);
      rotate(work, /*inverse=*/false);
    }
    work.show(Spec::kHeads);
  }

  void mix(const BranchWork& work) const override {
    ops::attention(work[Spec::kAttended], log_sums(work), work[Spec::kHeads], packed_rows(work), shape(work));
    if (!spec_.sinks.empty()) ops::add_sinks(work[Spec::kAttended], log_sums(work), sinks(work));
    work.show(Spec::kAttended);
  }

  void mix_cached(const BranchWork& work, const CachedRow& row) const override {
    attend_with_cache(work.call.context, work[Spec::kAttended], work[Spec::kHeads],
                      work.cached(Spec::kKeysAndValues, row.slot), row, shape(work), sinks(work));
  }

  void output(const BranchWork& work, const Tensor& y, ops::Into into) const override {
    work.forward(y, gated(work), Spec::kOut, into);
  }

  void output_backward(const BranchWork& work, const Tensor& d_y) const override {
    const Projector::Backward through = work.backward(d_y, Spec::kOut);
    through.add_weight_gradients(gated(work));
    through.input_gradient(work[Spec::kAttendedGradient]);
    if (spec_.gated)
      ops::sigmoid_gate_backward(work[Spec::kAttendedGradient], work[Spec::kGates], work[Spec::kAttended]);
  }

  void mix_backward(const BranchWork& work) const override {
    if (!spec_.sinks.empty() && work.weight(Spec::kSinks).gradient.defined()) {
      ops::sinks_backward(work.weight(Spec::kSinks).gradient, work[Spec::kAttendedGradient], work[Spec::kAttended],
                          log_sums(work), sinks(work));
    }
    ops::attention_backward(work[Spec::kHeads], work[Spec::kAttendedGradient], work[Spec::kAttended], log_sums(work),
                            packed_rows(work), shape(work));
  }

  void project_backward(const BranchWork& work, const Tensor& normed, const Tensor& d_normed) const override {
    const Tensor d_qkv = work[Spec::kHeads];
    if (spec_.fuses_norms()) {
      ops::norm_and_rotate_backward(d_qkv, work.norm(Spec::kQueryNorm).d_weight, work.norm(Spec::kKeyNorm).d_weight,
                                    work[Spec::kRawQk], head_norms(work), table_, work.of_tile(work.pass.positions));
    } else {
      rotate(work, /*inverse=*/true);
      if (spec_.has_norms()) apply_norms(work, /*backward=*/true);
    }
    work.show(Spec::kHeads);
    for (const auto& [own, as_projected] : rearranged(work)) as_projected.copy_(own);
    const Projector::Backward through = work.backward(projected(work), Spec::kQkv);
    through.add_weight_gradients(normed);
    through.input_gradient(d_normed);
  }

 private:
  Tensor projected(const BranchWork& work) const {
    return work[spec_.qkv_by_head || spec_.gated ? Spec::kByHead : Spec::kHeads];
  }
  const ops::PackedRows& packed_rows(const BranchWork& work) const {
    return spec_.square > 0 ? work.pass.squares : work.pass.rows;
  }
  Tensor sinks(const BranchWork& work) const {
    return spec_.sinks.empty() ? Tensor() : work.weight(Spec::kSinks).value;
  }
  Tensor log_sums(const BranchWork& work) const { return work[Spec::kLogSums].view({spec_.heads, work.tokens()}); }

  // Where the projection does not lie as the ops want it: pairs of views, of their place and of the projection's.
  std::vector<std::array<Tensor, 2>> rearranged(const BranchWork& work) const {
    const Tensor qkv = work[Spec::kHeads];
    const int64_t h = spec_.heads, d = spec_.head_dim, queries = spec_.query_width();
    if (spec_.qkv_by_head) return {{qkv.view({-1, 3, h, d}), projected(work).view({-1, h, 3, d}).transpose(1, 2)}};
    if (!spec_.gated) return {};
    const Tensor with_gates = projected(work).narrow(1, 0, 2 * queries).view({-1, h, 2, d});
    return {{qkv.narrow(1, 0, queries).view({-1, h, d}), with_gates.select(2, 0)},
            {work[Spec::kGates].view({-1, h, d}), with_gates.select(2, 1)},
            {qkv.slice(1, queries), projected(work).slice(1, 2 * queries)}};
  }

  // The input of the last linear layer. Behind a gate it lies where its gradient will.
  Tensor gated(const BranchWork& work) const {
    if (!spec_.gated) return work[Spec::kAttended];
    ops::sigmoid_gate(work[Spec::kAttendedGradient], work[Spec::kAttended], work[Spec::kGates]);
    return work[Spec::kAttendedGradient];
  }

  ops::AttentionShape shape(const BranchWork& work) const {
    const ModelContext& context = work.call.context;
    return {.heads = spec_.heads,
            .kv_heads = spec_.kv_heads,
            .head_dim = spec_.head_dim,
            .compute_capability = context.compute_capability,
            .scale = spec_.scale,
            .window = spec_.window,
            .score_cap = spec_.score_cap,
            .dropout = work.dropout(spec_.dropout, Site::kMixer),
            .kv_heads_at_once = context.limits.kv_heads_at_once(spec_.kv_heads),
            .both_ways = spec_.both_ways};
  }

  ops::HeadNorms head_norms(const BranchWork& work) const {
    SHARDFIT_ASSERT(!work.pass.second_positions.defined());
    return {spec_.heads, spec_.kv_heads, work.norm(Spec::kQueryNorm).weights, work.norm(Spec::kKeyNorm).weights};
  }

  void rotate(const BranchWork& work, bool inverse) const {
    if (spec_.rotated == 0) return;
    ops::RotaryShape heads{spec_.heads + spec_.kv_heads, spec_.head_dim, 0, spec_.rotary_pairs};
    ops::rotary(work[Spec::kHeads], heads, table_, work.of_tile(work.pass.positions), inverse);
    if (growth_.defined()) {
      ops::rotary(work[Spec::kHeads], {spec_.heads, spec_.head_dim}, growth_, work.of_tile(work.pass.positions),
                  inverse);
    }
    if (!work.pass.second_positions.defined()) return;
    heads.first = spec_.head_dim / 2;
    ops::rotary(work[Spec::kHeads], heads, table_, work.of_tile(work.pass.second_positions), inverse);
  }

  // In place on q and k, or on their gradients. The ops take dense rows, so a tile's kRawQk has all of q and then k.
  void apply_norms(const BranchWork& work, bool backward) const {
    const auto apply = [&](NormId id, int64_t first, int64_t width) {
      const NormLayer& norm = work.norm(id);
      const auto dense = [&](BufferId buffer, int64_t before) {
        return matrix_at(work[buffer].view({-1}), before * work.tokens(), work.tokens(), width);
      };
      const auto rows = [&](const Tensor& x) { return x.view({-1, norm.weights.weight.numel()}); };
      const Tensor own = work[Spec::kHeads].narrow(1, first, width);
      const Tensor raw = dense(Spec::kRawQk, first);
      const Tensor result = dense(Spec::kNormScratch, 0);
      if (backward) {
        norm.backward(rows(result.zero_()), rows(dense(Spec::kNormScratch, width).copy_(own)), rows(raw));
      } else {
        ops::norm(rows(result), rows(raw.copy_(own)), norm.weights);
      }
      own.copy_(result);
    };
    apply(Spec::kQueryNorm, 0, spec_.query_width());
    apply(Spec::kKeyNorm, spec_.query_width(), spec_.key_width());
  }

  const Spec& spec_;
  Tensor table_;
  Tensor growth_;
};

}  // namespace

std::unique_ptr<BranchRunner> make_attention(const AttentionSpec& spec, const RotaryTables& rotary) {
  return std::make_unique<AttentionRunner>(spec, rotary);
}

}  // namespace shardfit
