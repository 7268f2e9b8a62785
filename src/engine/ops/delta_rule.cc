// The delta rule's entries, and how its work is dealt to a CPU's threads and to a GPU's blocks.
#include "ops/delta_rule.h"

#include <ATen/Parallel.h>

#include <atomic>
#include <numeric>

#include "base/error.h"
#include "ops/cpu.h"
#include "ops/delta_forms.h"
#include "ops/delta_kernels.h"
#include "ops/fused_launch.h"

namespace shardfit::ops {
namespace {

void check(const DeltaOperands& x) {
  const DeltaShape& shape = x.shape;
  SHARDFIT_ASSERT(shape.key_heads > 0 && shape.value_heads > 0 && shape.value_heads % shape.key_heads == 0);
  SHARDFIT_ASSERT(shape.key_dim > 0 && shape.value_dim > 0 && is_matrix(x.qkv) && x.qkv.size(1) == shape.channels());
  const int64_t tokens = x.qkv.size(0);
  const at::ScalarType type = x.qkv.scalar_type();
  SHARDFIT_ASSERT(is(x.out, type, {tokens, shape.values_width()}));
  SHARDFIT_ASSERT(is_column_slice(x.gates.inputs, type, {tokens, 2 * shape.value_heads}));
  SHARDFIT_ASSERT(is(x.gates.log_rates, type, {shape.value_heads}) && is_like(x.gates.biases, x.gates.log_rates));
  SHARDFIT_ASSERT(tokens == 0 || are_separate_rows(x.rows, tokens));
}

// ---- On a CPU

// Gives each key head of each row to the next thread that is free, the longest rows first. `results` is the state in
// the forward, and [rows,2,hv] for the gates' weights in the backward.
void deal_heads(const DeltaOperands& x, bool backward, float* results) {
  const std::vector<int32_t>& bounds = x.rows.bounds;
  const DeltaShape& shape = x.shape;
  const auto tokens_of = [&](int64_t row) { return int64_t{bounds[row + 1] - bounds[row]}; };
  std::vector<int64_t> order(bounds.size() - 1);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), tokens_of);

  const int64_t tasks = std::ssize(order) * shape.key_heads;
  const int64_t threads = std::min<int64_t>(at::get_num_threads(), tasks);
  const int64_t elements = cpu_delta_tiles(shape) + (backward ? cpu_delta_history(shape, tokens_of(order[0])) : 0);
  const Tensor memory = x.qkv.new_empty({threads, elements}, at::kFloat);
  const kernels::DeltaKernels loops = kernels::delta_kernels();
  const cpu::Elements workspaces(memory), qkv(x.qkv), gates(x.gates.inputs), out(x.out);
  const kernels::DeltaHead any{.shape = shape,
                               .tiles = kernels::tile_kernels(dtype_of(x.qkv)),
                               .element_size = x.qkv.element_size(),
                               .log_rates = x.gates.log_rates.const_data_ptr(),
                               .biases = x.gates.biases.const_data_ptr()};
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, threads, 1, [&](int64_t thread, int64_t /*end*/) {
    auto* workspace = static_cast<float*>(workspaces.row(thread));
    std::fill_n(workspace, cpu_delta_tiles(shape), 0.0F);
    for (int64_t task = next++; task < tasks; task = next++) {
      const int64_t row = order[task / shape.key_heads];
      kernels::DeltaHead head = any;
      head.key_head = task % shape.key_heads;
      head.tokens = tokens_of(row);
      head.qkv = {qkv.row(bounds[row]), qkv.stride()};
      head.gates = {gates.row(bounds[row]), gates.stride()};
      head.out = {out.row(bounds[row]), out.stride()};
      if (backward) {
        loops.backward(head, workspace, results + row * 2 * shape.value_heads);
      } else {
        loops.forward(head, workspace, results);
      }
    }
  });
}

void cpu_forward(const DeltaOperands& x, const Tensor& state) {
  deal_heads(x, /*backward=*/false, state.defined() ? state.data_ptr<float>() : nullptr);
}

Tensor cpu_backward(const DeltaOperands& x) {
  const Tensor sums = x.qkv.new_zeros({std::ssize(x.rows.bounds) - 1, 2, x.shape.value_heads}, at::kFloat);
  deal_heads(x, /*backward=*/true, sums.data_ptr<float>());
  return sums.sum(0);
}

// ---- On a GPU

static_assert(fused::kChunkTokens == kDeltaChunk && fused::kFactorKinds == kDeltaFactorKinds);

// The temporaries of a pass, and the launches for some of its heads at a time.
class Launcher {
 public:
  Launcher(const DeltaOperands& x, bool backward) : x_(x) {
    const DeltaShape& shape = x.shape;
    const int64_t tokens = x.qkv.size(0);
    at_once_ = delta_key_heads_at_once(shape, tokens) * shape.sharers();
    const auto take = [&](int64_t of_head) {
      return memory_.emplace_back(x.qkv.new_empty({at_once_ * of_head}, at::kFloat)).data_ptr<float>();
    };
    const int64_t states = (tokens - 1) / kDeltaChunk * shape.state_elements();
    work = {.qkv = x.qkv.data_ptr(),
            .out = x.out.data_ptr(),
            .gates = x.gates.inputs.data_ptr(),
            .log_rates = x.gates.log_rates.const_data_ptr(),
            .biases = x.gates.biases.const_data_ptr(),
            .gates_stride = x.gates.inputs.stride(0),
            .rows = device_rows(x.rows),
            .key_heads = static_cast<int>(shape.key_heads),
            .value_heads = static_cast<int>(shape.value_heads),
            .key_dim = static_cast<int>(shape.key_dim),
            .value_dim = static_cast<int>(shape.value_dim),
            .factors = take(tokens * kDeltaFactorKinds),
            .inverses = take(tokens * kDeltaChunk),
            .scores = take(tokens * kDeltaChunk),
            .overlaps = backward ? take(tokens * kDeltaChunk) : nullptr,
            .writes = take(tokens * shape.value_dim),
            .d_values = backward ? take(tokens * shape.value_dim) : nullptr,
            .states = take(states),
            .d_states = backward ? take(states) : nullptr};
  }

  // Moves on to the next heads, and finds their writes and states. False if there are none.
  bool scan_next_heads() {
    work.first_head += work.heads;
    work.heads = static_cast<int>(std::min(at_once_, x_.shape.value_heads - work.first_head));
    if (work.heads == 0) return false;
    launch(chunks() * work.heads, fused::DeltaPrepare{work});
    launch(work.rows.count * strips(), fused::DeltaScan{work});
    return true;
  }

  template <class Arguments>
  void launch(int64_t blocks, const Arguments& arguments) const {
    fused::launch(x_.qkv, {fused::blocks_for(blocks), fused::kMostThreads}, arguments);
  }

  int64_t chunks() const { return work.rows.tokens / kDeltaChunk + work.rows.count; }  // At most.
  int64_t strips() const { return work.heads * ceil_div(work.value_dim, kDeltaChunk); }

  fused::DeltaWork work{};

 private:
  const DeltaOperands& x_;
  int64_t at_once_ = 0;  // Value heads.
  std::vector<Tensor> memory_;
};

void fused_forward(const DeltaOperands& x, const Tensor& state) {
  Launcher launcher(x, /*backward=*/false);
  const Tensor first_state = state.defined() ? state.clone() : Tensor();
  launcher.work.first_state = static_cast<const float*>(fused::address_or_null(first_state));
  launcher.work.last_state = static_cast<float*>(fused::address_or_null(state));
  while (launcher.scan_next_heads()) {
    launcher.launch(launcher.chunks() * launcher.strips(), fused::DeltaOutput{launcher.work});
  }
}

Tensor fused_backward(const DeltaOperands& x) {
  Launcher launcher(x, /*backward=*/true);
  const int blocks = fused::blocks_for(std::min(launcher.chunks() * x.shape.key_heads, kDeltaGradientBlocks));
  const Tensor of_blocks = x.qkv.new_empty({blocks, cuda_delta_block_elements(x.shape)}, at::kFloat);
  const Tensor terms = x.qkv.new_empty({x.qkv.size(0), 2, x.shape.value_heads}, at::kFloat);
  while (launcher.scan_next_heads()) {
    launcher.launch(launcher.work.rows.count * launcher.strips(), fused::DeltaScanBackward{launcher.work});
    launcher.launch(blocks, fused::DeltaGradients{launcher.work, of_blocks.data_ptr<float>(), terms.data_ptr<float>()});
  }
  return terms.sum(0);
}

}  // namespace

void delta_rule(const Tensor& out, const Tensor& qkv, const DeltaGates& gates, const PackedRows& rows,
                const DeltaShape& shape, const Tensor& state) {
  const auto form =
      pick("delta_rule", {&out, &qkv, &gates.inputs, &gates.log_rates, &gates.biases, &rows.device_bounds, &state},
           portable::delta_rule, cpu_forward, fused_forward);
  const DeltaOperands operands{out, qkv, gates, rows, shape};
  check(operands);
  if (qkv.numel() == 0) return;
  SHARDFIT_ASSERT(!state.defined() || (is(state, at::kFloat, {shape.value_heads, shape.key_dim, shape.value_dim}) &&
                                       rows.bounds.size() == 2));
  form(operands, state);
}

void delta_rule_backward(const Tensor& qkv, const DeltaGates& gates, const Tensor& d_log_rates, const Tensor& d_biases,
                         const Tensor& d_out, const PackedRows& rows, const DeltaShape& shape) {
  const auto form =
      pick("delta_rule_backward",
           {&qkv, &gates.inputs, &gates.log_rates, &gates.biases, &d_log_rates, &d_biases, &d_out, &rows.device_bounds},
           portable::delta_rule_backward, cpu_backward, fused_backward);
  const DeltaOperands operands{d_out, qkv, gates, rows, shape};
  check(operands);
  for (const Tensor* gradient : {&d_log_rates, &d_biases}) {
    SHARDFIT_ASSERT(!gradient->defined() || is(*gradient, at::kFloat, {shape.value_heads}));
  }
  if (qkv.numel() == 0) return;
  const Tensor sums = form(operands);
  if (d_log_rates.defined()) d_log_rates.add_(sums[0]);
  if (d_biases.defined()) d_biases.add_(sums[1]);
}

}  // namespace shardfit::ops
