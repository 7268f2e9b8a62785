// Attention in every form. ATen's two CUDA kernels get stand-ins on the CPU, which enforce what the real ones demand or
// silently assume, so that the calls and the layouts around them are tested without a GPU.
#include <ATen/core/Tensor.h>  // The next two need it.
#include <ATen/ops/_flash_attention_backward_ops.h>
#include <ATen/ops/_flash_attention_forward_ops.h>
#include <ATen/ops/mm.h>
#include <rapidcheck.h>
#include <torch/library.h>

#include <thread>

#include "base/error.h"
#include "ops/allocation_probe.h"
#include "ops/harness.h"
#include "ops/portable.h"

namespace shardfit::ops::test {
namespace {

using Bounds = std::vector<int32_t>;

struct Pack {
  AttentionShape shape;
  Bounds bounds;
  std::vector<int32_t> prefixes;
  std::vector<TokenSpan> spans;

  int64_t tokens() const { return bounds.back(); }
  int64_t qkv_width() const { return (shape.heads + 2 * shape.kv_heads) * shape.head_dim; }
  int64_t out_width() const { return shape.heads * shape.head_dim; }
};

// From q[T,h,d], k and v [T,g,d], all fp64: out[T,h,d] and log_sums[h,T]. One dense mask covers the whole pack.
std::pair<Tensor, Tensor> reference(const Tensor& q, const Tensor& k, const Tensor& v, const Pack& pack) {
  const AttentionShape& shape = pack.shape;
  const int64_t tokens = q.size(0);
  const Tensor hidden = at::full({tokens, tokens}, true, at::kBool);
  const Tensor kept = at::full({q.size(1), tokens, tokens}, 1, at::kDouble);
  auto* hides = hidden.data_ptr<bool>();
  for (std::size_t row = 0; row + 1 < pack.bounds.size(); ++row) {
    const int64_t first = pack.bounds[row], end = pack.bounds[row + 1];
    for (int64_t query = first; query < end; ++query) {
      for (int64_t key = first; key < end; ++key) {
        const auto has_both = [&](TokenSpan span) { return span.begin <= query && query < key && key < span.end; };
        const bool is_seen = key <= query || shape.both_ways || std::ranges::any_of(pack.spans, has_both);
        const bool recent = is_seen && (shape.window == 0 || query - key < shape.window);
        hides[query * tokens + key] = !recent && (pack.prefixes.empty() || key - first >= pack.prefixes[row]);
      }
    }
    for (int32_t head = 0; shape.dropout.active() && head < q.size(1); ++head) {
      kept[head].slice(1, first, end).copy_(dropout_mask(shape.dropout, end - first, head));
    }
  }
  const auto per_query_head = [&](const Tensor& x) {
    return x.repeat_interleave(q.size(1) / x.size(1), 1).transpose(0, 1);
  };
  Tensor scores =
      per_query_head(q).bmm(per_query_head(k).mT()) * (shape.scale > 0 ? shape.scale : std::pow(q.size(2), -0.5));
  if (shape.score_cap > 0) scores = (scores / shape.score_cap).tanh() * shape.score_cap;
  scores = scores.masked_fill(hidden, -kInfinity);
  return {(scores.softmax(2) * kept).bmm(per_query_head(v)).transpose(0, 1), scores.logsumexp(2)};
}

// ---- The stand-ins

using Maybe = const std::optional<Tensor>&;
using MaybeSize = std::optional<c10::SymInt>;

bool absent(Maybe x) { return !x || !x->defined(); }

std::pair<Tensor, Tensor> stand_in_forward(const Tensor& q, const Tensor& k, const Tensor& v, const Pack& pack) {
  for (const Tensor& x : {q, k, v}) {
    SHARDFIT_ASSERT(x.dim() == 3 && x.stride(2) == 1 && x.size(2) % 8 == 0 && x.stride(0) % 8 == 0);
    SHARDFIT_ASSERT(x.scalar_type() == q.scalar_type() && x.size(0) == pack.tokens());
  }
  const auto [out, log_sums] = reference(q.to(at::kDouble), k.to(at::kDouble), v.to(at::kDouble), pack);
  return {out.to(q.scalar_type()).contiguous(), log_sums.to(at::kFloat).contiguous()};
}

Tensors stand_in_backward(const Tensor& d_out, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                          const Tensor& log_sums, const Pack& pack) {
  const auto forward = stand_in_forward(q, k, v, pack);
  SHARDFIT_ASSERT(out.is_contiguous() && out.equal(forward.first) && log_sums.equal(forward.second));
  Tensors results;
  std::thread([&] {  // The dispatcher has switched autograd off on this thread.
    const Tensors leaves{leaf(q), leaf(k), leaf(v)};
    reference(leaves[0], leaves[1], leaves[2], pack).first.backward(d_out.to(at::kDouble));
    for (const Tensor& x : leaves) results.push_back(x.grad().to(q.scalar_type()).contiguous());
  })
      .join();
  return results;
}

Pack flash_pack(const Tensor& q, const Tensor& of_q, const Tensor& of_k, const c10::SymInt& max_q,
                const c10::SymInt& max_k, std::optional<double> scale, const MaybeSize& left, const MaybeSize& right) {
  SHARDFIT_ASSERT(q.element_size() == 2 && of_q.numel() > 1 && of_q.is_contiguous() && of_q.equal(of_k));
  SHARDFIT_ASSERT(max_q == max_k && max_q > 1 && max_q >= of_q.diff().max().item<int64_t>());
  SHARDFIT_ASSERT(left.has_value() == right.has_value() && right.value_or(0) == 0);
  return {{.scale = scale.value_or(0), .window = left.value_or(-1).expect_int() + 1},
          {of_q.data_ptr<int32_t>(), of_q.data_ptr<int32_t>() + of_q.numel()}};
}

// The dispatcher fixes these signatures. `later` are the optional arguments that releases after torch 2.11 have added.
// NOLINTBEGIN(performance-unnecessary-value-param)
template <class... Later>
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> flash_forward(const Tensor& q, const Tensor& k, const Tensor& v,
                                                                 Maybe of_q, Maybe of_k, c10::SymInt max_q,
                                                                 c10::SymInt max_k, double dropout, bool causal,
                                                                 bool debug, std::optional<double> scale,
                                                                 MaybeSize left, MaybeSize right, Maybe used,
                                                                 Maybe alibi, Later... later) {
  SHARDFIT_ASSERT((!later.has_value() && ...));
  SHARDFIT_ASSERT(dropout == 0 && !debug && absent(used) && absent(alibi));
  Pack pack = flash_pack(q, of_q.value_or(Tensor()), of_k.value_or(Tensor()), max_q, max_k, scale, left, right);
  pack.shape.both_ways = !causal;
  const auto [out, log_sums] = stand_in_forward(q, k, v, pack);
  return {out, log_sums, {}, {}, {}};
}

template <class... Later>
std::tuple<Tensor, Tensor, Tensor> flash_backward(const Tensor& d_out, const Tensor& q, const Tensor& k,
                                                  const Tensor& v, const Tensor& out, const Tensor& log_sums,
                                                  const Tensor& of_q, const Tensor& of_k, c10::SymInt max_q,
                                                  c10::SymInt max_k, double dropout, bool causal, const Tensor& rng,
                                                  const Tensor& unused, std::optional<double> scale, MaybeSize left,
                                                  MaybeSize right, Later... later) {
  SHARDFIT_ASSERT((!later.has_value() && ...));
  SHARDFIT_ASSERT(dropout == 0 && log_sums.is_contiguous());
  SHARDFIT_ASSERT(rng.scalar_type() == at::kUInt64 && rng.numel() == 2 && unused.scalar_type() == at::kUInt64);
  Pack pack = flash_pack(q, of_q, of_k, max_q, max_k, scale, left, right);
  pack.shape.both_ways = !causal;
  const Tensors d = stand_in_backward(d_out, q, k, v, out, log_sums, pack);
  return {d[0], d[1], d[2]};
}

Pack efficient_pack(const Tensor& q, const Tensor& k, const Tensor& v, std::optional<double> scale,
                    std::optional<int64_t> window, int64_t mask) {
  SHARDFIT_ASSERT(mask == 0 || mask == 1);
  SHARDFIT_ASSERT(q.dim() == 4 && q.size(0) == 1 && k.sizes() == q.sizes() && v.sizes() == q.sizes());
  SHARDFIT_ASSERT(window.value_or(1) > 0);
  return {{.scale = scale.value_or(0), .window = window.value_or(0), .both_ways = mask == 0},
          {0, static_cast<int32_t>(q.size(1))}};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt> efficient_forward(
    const Tensor& q, const Tensor& k, const Tensor& v, Maybe bias, Maybe of_q, Maybe of_k, MaybeSize, MaybeSize,
    double dropout, int64_t mask, bool want_log_sums, std::optional<double> scale, Maybe used,
    std::optional<int64_t> window) {
  SHARDFIT_ASSERT(absent(bias) && absent(of_q) && absent(of_k) && absent(used));
  SHARDFIT_ASSERT(dropout == 0 && want_log_sums);
  const auto [out, log_sums] = stand_in_forward(q[0], k[0], v[0], efficient_pack(q, k, v, scale, window, mask));
  const Tensor padded = at::cat({log_sums, at::full({q.size(2), -q.size(1) & 31}, kInfinity)}, 1);
  return {out.unsqueeze(0), padded.unsqueeze(0), {}, {}, q.size(1), q.size(1)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> efficient_backward(
    const Tensor& d_out, const Tensor& q, const Tensor& k, const Tensor& v, Maybe bias, const Tensor& out, Maybe of_q,
    Maybe of_k, c10::SymInt max_q, c10::SymInt max_k, const Tensor& log_sums, double dropout, const Tensor& seed,
    const Tensor& offset, int64_t mask, bool want_d_bias, std::optional<double> scale, std::optional<int64_t>,
    std::optional<int64_t> window, bool shared) {
  const int64_t tokens = q.size(1);
  SHARDFIT_ASSERT(absent(bias) && absent(of_q) && absent(of_k) && !want_d_bias && !shared);
  SHARDFIT_ASSERT(dropout == 0 && max_q == tokens && max_k == tokens && seed.dim() + offset.dim() == 0);
  SHARDFIT_ASSERT(log_sums.is_contiguous() && log_sums.size(2) == round_up(tokens, 32));
  SHARDFIT_ASSERT(log_sums.slice(2, tokens).eq(kInfinity).all().item<bool>());
  const Tensors d = stand_in_backward(d_out[0], q[0], k[0], v[0], out[0], log_sums[0].slice(1, 0, tokens),
                                      efficient_pack(q, k, v, scale, window, mask));
  return {d[0].unsqueeze(0), d[1].unsqueeze(0), d[2].unsqueeze(0), {}};
}
// NOLINTEND(performance-unnecessary-value-param)

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("_flash_attention_forward", static_cast<at::_ops::_flash_attention_forward::schema*>(flash_forward));
  library.impl("_flash_attention_backward", static_cast<at::_ops::_flash_attention_backward::schema*>(flash_backward));
  library.impl("_efficient_attention_forward", efficient_forward);
  library.impl("_efficient_attention_backward", efficient_backward);
}

// ---- The tests

// 80 if the card multiplies bf16 into fp32, which came with that generation; else 75.
int compute_capability() {
  if (!at::hasCUDA()) return 0;
  const Tensor x = at::zeros({8, 8}, at::device(at::kCUDA).dtype(at::kBFloat16));
  try {
    return at::mm(x, x, at::kFloat).defined() ? 80 : 75;
  } catch (const c10::Error&) {
    return 75;
  }
}

class Attention : public OpTest {
 protected:
  // out, log_sums and the gradient: through the public ops, or with the given kernel.
  Tensors run(const Pack& pack, const Tensor& qkv, const Tensor& d_out, std::optional<AttentionKernel> kernel = {}) {
    AttentionShape shape = pack.shape;
    shape.compute_capability = compute_capability();
    if (shape.dropout.keys.defined()) shape.dropout.keys = place(shape.dropout.keys);
    const PackedRows rows{pack.bounds, place(at::tensor(pack.bounds)), pack.prefixes, {}, pack.spans};
    const Tensor out = garbage(d_out.sizes()), log_sums = garbage({shape.heads, pack.tokens()}, at::kFloat);
    const Tensor gradient = place(qkv);
    if (kernel) {
      portable::attention_with(*kernel, out, log_sums, gradient, rows, shape);
      portable::attention_backward_with(*kernel, gradient, place(d_out), out, log_sums, rows, shape);
    } else {
      attention(out, log_sums, gradient, rows, shape);
      attention_backward(gradient, place(d_out), out, log_sums, rows, shape);
    }
    return {out, log_sums, gradient};
  }

  void expect_autograd(const Pack& pack, std::optional<AttentionKernel> kernel = {}) {
    const int64_t h = pack.shape.heads, g = pack.shape.kv_heads, d = pack.shape.head_dim;
    SCOPED_TRACE(testing::Message() << h << '/' << g << " heads of " << d << ", " << pack.tokens() << " tokens, window "
                                    << pack.shape.window);
    const Tensor qkv = random({pack.tokens(), pack.qkv_width()}), d_out = random({pack.tokens(), pack.out_width()});
    const Tensor x = leaf(qkv);
    const Tensors heads = x.view({pack.tokens(), h + 2 * g, d}).split_with_sizes({h, g, g}, 1);
    const auto [out, log_sums] = reference(heads[0], heads[1], heads[2], pack);
    out.flatten(1).backward(d_out.to(at::kDouble));
    // The backward starts from the rounded `out`, and the CUDA kernels round their probabilities.
    expect_results([&] { return run(pack, qkv, d_out, kernel); }, {out.flatten(1), log_sums, x.grad()},
                   {.of_largest = 1});
  }
};
INSTANTIATE_TEST_SUITE_P(, Attention, testing::ValuesIn(variants()), testing::PrintToStringParamName());

const std::vector<Pack>& packs() {
  static const std::vector<Pack> all{
      {{1, 1, 8}, {0, 1}},
      {{4, 2, 8}, {0, 1, 2, 3}},
      {{3, 3, 16}, {0, 32, 33, 50}},
      {{4, 1, 8}, {0, 5, 40}},
      {{6, 2, 24}, {0, 70, 71, 108}},
      {{.heads = 2, .kv_heads = 1, .head_dim = 8, .scale = 0.6, .window = 1}, {0, 9}},
      {{.heads = 4, .kv_heads = 2, .head_dim = 8, .scale = 0.2, .window = 7}, {0, 7, 15, 18, 60}},
      {{.heads = 2, .kv_heads = 2, .head_dim = 8, .both_ways = true}, {0, 4, 5, 140}},
  };
  return all;
}

TEST_P(Attention, AgreesWithAutogradAndNeverCrossesRows) {
  for (const Pack& pack : packs()) expect_autograd(pack);
  expect_autograd({{2, 1, 8}, {0}});
  expect_autograd({{6, 3, 5}, {0, 19, 22}});  // No CUDA kernel takes this head size.
  expect_autograd({{2, 1, 8}, {0, 3, 530}});  // Several blocks of keys.
  for (const int64_t head_dim : {128, 256}) expect_autograd({{2, 1, head_dim}, {0, 3, 70}});
}

// Long enough for several tiles of the portable form, and blocks of the tuned one.
TEST_P(Attention, AWindowAPrefixACapAndDropoutAgreeWithAutogradAloneAndTogether) {
  const Pack plain{{3, 1, 12}, {0, 1, 21, 321}};
  for (const int options : {1, 2, 4, 8, 15}) {
    SCOPED_TRACE(options);
    Pack pack = plain;
    if ((options & 1) != 0) pack.shape.window = 17;
    if ((options & 2) != 0) pack.prefixes = {1, 0, options == 2 ? 270 : 110};
    if ((options & 4) != 0) pack.shape.score_cap = 1.5;
    if ((options & 8) != 0) pack.shape.dropout = {0.25, random_keys(pack.tokens()), 3};
    expect_autograd(pack);
  }
  expect_autograd(
      {{.heads = 4, .kv_heads = 2, .head_dim = 8, .dropout = {0.5, random_keys(50)}}, {0, 30, 50}, {30, 7}});
}

// One span crosses the portable form's tiles, and is longer than the window.
TEST_P(Attention, AQueryInASpanSeesAllOfItThatItsWindowAllows) {
  for (const int64_t window : {0, 17}) {
    expect_autograd({{.heads = 3, .kv_heads = 1, .head_dim = 12, .window = window},
                     {0, 20, 320},
                     {},
                     {{0, 5}, {5, 9}, {15, 20}, {21, 23}, {150, 290}}});
  }
}

TEST_P(Attention, RowsThatShareTheirStartAgreeWithAutogradOnWholeRows) {
  for (const int64_t window : {0, 6}) {
    // A pair, a plain row, and a pair whose second row has one token of its own.
    const Pack whole{{.heads = 4, .kv_heads = 2, .head_dim = 8, .window = window}, {0, 40, 75, 80, 90, 100}};
    const std::vector<int32_t> shared{0, 12, 0, 0, 9};
    const Tensor sources =
        at::cat({at::arange(40), at::arange(12), at::arange(40, 78), at::arange(68, 77), at::arange(78, 79)});
    const Tensor kept = at::cat({at::arange(40), at::arange(52, 90), at::arange(99, 100)});
    const Tensor qkv = random({79, whole.qkv_width()}), d_out = random({79, whole.out_width()});
    const Tensor x = leaf(qkv);
    const Tensors heads = x.index_select(0, sources).view({100, 8, 8}).split_with_sizes({4, 2, 2}, 1);
    const Tensor expected = reference(heads[0], heads[1], heads[2], whole).first.flatten(1).index_select(0, kept);
    expected.backward(d_out.to(at::kDouble));
    const auto folded = [&] {
      AttentionShape shape = whole.shape;
      shape.compute_capability = compute_capability();
      const PackedRows rows{whole.bounds, place(at::tensor(whole.bounds)), {}, shared};
      const Tensor out = garbage(d_out.sizes()), log_sums = garbage({4, 79}, at::kFloat), gradient = place(qkv);
      attention(out, log_sums, gradient, rows, shape);
      attention_backward(gradient, place(d_out), out, log_sums, rows, shape);
      return Tensors{out, gradient};
    };
    expect_results(folded, {expected, x.grad()}, {.of_largest = 1});
  }
}

TEST_P(Attention, ARowGetsTheSameDropoutWhereverItIsPacked) {
  const Tensor qkv = random({50, 64}), d_out = random({50, 32}), keys = random_keys(50);
  const auto packed = [&](const Bounds& bounds, int64_t shift) {
    const AttentionShape shape{.heads = 4, .kv_heads = 2, .head_dim = 8, .dropout = {0.4, keys.roll(shift), 9}};
    const Tensors results = run({shape, bounds}, qkv.roll(shift, 0), d_out.roll(shift, 0));
    return at::cat({results[0], results[2]}, 1).roll(-shift, 0);
  };
  EXPECT_TRUE(is_close(packed({0, 13, 50}, 0), packed({0, 37, 50}, 37)));
}

TEST_P(Attention, NonFiniteInputsStayNonFinite) {
  for (const auto& [bad, cap] : {std::pair{kNaN, 0.0}, {kInfinity, 0.0}, {kNaN, 50.0}}) {
    for (const int32_t tokens : {3, 40, 200}) {
      for (const int64_t column : {0, 8, 16}) {  // In q, k and v.
        const Tensor qkv = random({tokens, 24}).abs_();
        qkv[1][column].fill_(bad);
        const Pack pack{{.heads = 1, .kv_heads = 1, .head_dim = 8, .score_cap = cap}, {0, tokens}};
        const Tensors results = run(pack, qkv, random({tokens, 8}));
        EXPECT_FALSE(all_finite(results[0]) || all_finite(results[2])) << bad << " at " << column << " of " << tokens;
      }
    }
  }
}

class AttentionKernels : public Attention {};
INSTANTIATE_TEST_SUITE_P(, AttentionKernels,
                         testing::Values(Variant{"portable", DType::kFloat32}, Variant{"portable", DType::kBFloat16}),
                         testing::PrintToStringParamName());

TEST_P(AttentionKernels, TheCudaKernelsAreCalledAsTheyDemand) {
  for (const Pack& pack : packs()) {
    expect_autograd(pack, AttentionKernel::kEfficient);
    if (type() != at::kFloat) expect_autograd(pack, AttentionKernel::kFlash);
  }
}

TEST_P(AttentionKernels, TheCudaKernelsGiveTheSameAFewHeadsAtATime) {
  for (const int64_t at_once : {1, 2}) {
    const Pack pack{{.heads = 6, .kv_heads = 3, .head_dim = 8, .window = 20, .kv_heads_at_once = at_once}, {0, 5, 47}};
    expect_autograd(pack, AttentionKernel::kEfficient);
    if (type() != at::kFloat) expect_autograd(pack, AttentionKernel::kFlash);
  }
}

TEST_P(AttentionKernels, TheFormsAgreeOnRandomPacksAndAnyThreads) {
  EXPECT_TRUE(rc::check([&] {
    const auto below = [](int32_t end) { return *rc::gen::resize(100, rc::gen::inRange(0, end)); };
    const int64_t kv_heads = 1 + below(2);
    Pack pack{{kv_heads * (1 + below(5)), kv_heads, 1 + below(40)}, {0}};
    const bool prefixed = below(3) == 0;
    for (int row = below(3); row >= 0; --row) {
      const int32_t tokens = 1 + below(below(8) == 0 ? 400 : 110);
      pack.bounds.push_back(pack.bounds.back() + tokens);
      if (prefixed) pack.prefixes.push_back(below(tokens + 1));
    }
    pack.shape.window = below(2) * below(120);
    pack.shape.score_cap = below(2) * 4;
    pack.shape.dropout = {0.1 * below(2), random_keys(pack.tokens())};
    const Tensor qkv = random({pack.tokens(), pack.qkv_width()}), d_out = random({pack.tokens(), pack.out_width()});
    use("portable");
    const Tensors tiled = run(pack, qkv, d_out);
    use_portable_form_on_cpu(false);
    at::set_num_threads(1 + below(4));
    const Tensors tuned = run(pack, qkv, d_out), again = run(pack, qkv, d_out);
    at::set_num_threads(1);
    for (int i = 0; i < 3; ++i) RC_ASSERT(is_close(tuned[i], tiled[i], {2, 2}) && tuned[i].equal(again[i]));
  }));
}

TEST_P(AttentionKernels, ALongRowAgreesAcrossTilesAndKeepsWithinThePlannedTemporaries) {
  constexpr int32_t kLong = 1100;
  const Pack pack{{32, 8, 8}, {0, 7, 7 + kLong}};
  static_assert(32 * kPortableAttentionTile * kLong > kPortableSliceElements);
  const Tensor qkv = random({pack.tokens(), pack.qkv_width()}), d_out = random({pack.tokens(), pack.out_width()});
  const PackedRows rows{pack.bounds, at::tensor(pack.bounds)};
  for (const auto& [unusual, window] : {std::pair<bool, int64_t>{false, 0}, {false, 100}, {true, 0}}) {
    const AttentionLoad load{GetParam().type, 32, 8, 8, pack.tokens(), 2, kLong, unusual, window};
    AttentionShape shape = pack.shape;
    shape.window = window;
    shape.score_cap = unusual ? 50 : 0;
    shape.dropout = {unusual ? 0.1 : 0, random_keys(pack.tokens())};
    const auto measure = [&](Tensors& results) {
      results = {garbage(d_out.sizes()), garbage({32, pack.tokens()}, at::kFloat), place(qkv)};
      return AllocationProbe::peak_of([&] {
        attention(results[0], results[1], results[2], rows, shape);
        attention_backward(results[2], d_out, results[0], results[1], rows, shape);
      });
    };
    Tensors tiled, tuned;
    use_portable_form_on_cpu(true);
    EXPECT_LE(measure(tiled), cuda_attention_temporaries(AttentionKernel::kPortable, load).count);
    use_portable_form_on_cpu(false);
    EXPECT_EQ(measure(tuned), cpu_attention_temporaries(load, at::get_num_threads()).count);
    for (int i = 0; i < 3; ++i) EXPECT_TRUE(is_close(tiled[i], tuned[i], {2, 2})) << "result " << i;
  }
}

}  // namespace
}  // namespace shardfit::ops::test
