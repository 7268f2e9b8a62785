#include "model/layer_weights.h"

#include <optional>

namespace shardfit {
namespace {

Tensor part_of(const Tensor& flat, int64_t offset, at::IntArrayRef shape) {
  return flat.defined() ? flat.narrow(0, offset, c10::multiply_integers(shape)).view(shape) : Tensor();
}

class Viewer {
 public:
  Viewer(const ModelContext& context, int64_t index, const UnitTensors& unit)
      : spec_(context.spec), index_(index), layer_(context.layout.layers[index]), unit_(unit) {}

  NormLayer norm(Role role, std::optional<Role> bias_role, int64_t width) const {
    const auto [weight, d_weight] = view(role, {width});
    const auto [bias, d_bias] = bias_role ? view(*bias_role, {width}) : std::pair<Tensor, Tensor>();
    return {{spec_.norm, spec_.norm_epsilon, weight, bias}, d_weight, d_bias};
  }

  Linear linear(Role role, Role bias_role, int64_t out, int64_t in) const {
    Linear linear;
    std::tie(linear.matrix, linear.d_matrix) = spec_.transposed ? view(role, {in, out}) : view(role, {out, in});
    std::tie(linear.bias, linear.d_bias) = view(bias_role, {out});
    if (spec_.transposed) linear.matrix = linear.matrix.t();
    if (spec_.transposed && linear.d_matrix.defined()) linear.d_matrix = linear.d_matrix.t();

    int64_t ranks = 0;
    int64_t a_offset = 0;
    for (int64_t i = 0; i < std::ssize(layer_.adapters); ++i) {
      const LayerLayout::AdapterPlace& place = layer_.adapters[i];
      if (place.role != role) continue;
      if (ranks == 0) a_offset = place.a_offset;
      const auto b = [&](const Tensor& flat) { return part_of(flat, place.b_offset, {place.outputs, place.rank}); };
      linear.adapters.push_back({Range{0, place.outputs}.shifted(place.first_output), Range{ranks, ranks + place.rank},
                                 place.scale, site_of(index_, Site::kFirstAdapter, i), b(unit_.trained),
                                 b(unit_.gradient)});
      ranks += place.rank;
    }
    if (ranks > 0) {
      linear.a = part_of(unit_.trained, a_offset, {ranks, in});
      linear.d_a = part_of(unit_.gradient, a_offset, {ranks, in});
    }
    return linear;
  }

 private:
  // A role's values and gradient.
  std::pair<Tensor, Tensor> view(Role role, at::IntArrayRef shape) const {
    const auto [offset, trained] = layer_.places[static_cast<int>(role)];
    if (offset < 0) return {};
    if (!trained) return {part_of(unit_.frozen, offset, shape), {}};
    return {part_of(unit_.trained, offset, shape), part_of(unit_.gradient, offset, shape)};
  }

  const ModelSpec& spec_;
  int64_t index_;
  const LayerLayout& layer_;
  const UnitTensors& unit_;
};

}  // namespace

LayerWeights::LayerWeights(const ModelContext& context, int64_t index, const UnitTensors& unit) : index(index) {
  const ModelSpec& spec = context.spec;
  const Viewer viewer(context, index, unit);
  attention_norm = viewer.norm(Role::kAttentionNorm, Role::kAttentionNormBias, spec.hidden);
  qkv = viewer.linear(Role::kQkv, Role::kQkvBias, spec.qkv_width(), spec.hidden);
  query_norm = viewer.norm(Role::kQueryNorm, {}, spec.head_dim);
  key_norm = viewer.norm(Role::kKeyNorm, {}, spec.head_dim);
  attention_post_norm = viewer.norm(Role::kAttentionPostNorm, {}, spec.hidden);
  mlp_post_norm = viewer.norm(Role::kMlpPostNorm, {}, spec.hidden);
  attention_out = viewer.linear(Role::kAttentionOut, Role::kAttentionOutBias, spec.hidden, spec.attention_width());
  mlp_norm = viewer.norm(Role::kMlpNorm, Role::kMlpNormBias, spec.hidden);
  mlp_in = viewer.linear(Role::kMlpIn, Role::kMlpInBias, spec.mlp_in_width(), spec.hidden);
  mlp_out = viewer.linear(Role::kMlpOut, Role::kMlpOutBias, spec.hidden, spec.mlp);
  int64_t ranks = 0;
  for (Linear* linear : linears()) {
    linear->ranks_before = ranks;
    if (linear->a.defined()) ranks += linear->a.size(0);
  }
}

}  // namespace shardfit
