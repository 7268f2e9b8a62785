// The tuned attention: FlashAttention's blocking, on the tile kernels (ops/kernels.h).
//
// The unit of work is a group: one row, one key/value head, and the h/g query heads that share it. A group's queries
// are numbered token by token, so a strip of them spans few tokens and wastes little at the causal edge. A block of
// queries meets one block of keys at a time; both are widened to fp32 first.
#include <ATen/Parallel.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <limits>
#include <utility>

#include "base/scratch.h"
#include "ops/cpu.h"
#include "ops/kernels.h"

namespace shardfit::ops::cpu {
namespace {

using kernels::kStrip;
using kernels::QueryStrip;

constexpr int64_t kQueryBlock = 4 * kStrip;
constexpr int64_t kKeyBlock = 96;

struct Range {
  int64_t first;
  int64_t end;

  int64_t size() const { return end - first; }
};

struct Group {
  int64_t first_token;
  int64_t tokens;
  int64_t kv_head;
  int64_t queries;
  kernels::ScoreRule rule;
  const PackedRows* rows;

  int64_t last_key(int64_t position) const { return last_key_of(*rows, first_token + position) - first_token; }
  int64_t blocks() const { return ceil_div(queries, kQueryBlock); }
  Range block(int64_t index) const { return {index * kQueryBlock, std::min((index + 1) * kQueryBlock, queries)}; }
  int64_t cost() const { return queries * std::min<int64_t>(tokens, 2 * int64_t{rule.window}); }
};

// The longest first, so that the threads finish together.
std::vector<Group> groups_of(const PackedRows& rows, const AttentionShape& shape) {
  std::vector<Group> groups;
  for (std::size_t row = 0; row + 1 < rows.bounds.size(); ++row) {
    const int32_t tokens = rows.bounds[row + 1] - rows.bounds[row];
    const kernels::ScoreRule rule{
        .window = shape.window > 0 && shape.window < tokens ? static_cast<int32_t>(shape.window) : tokens,
        .prefix = prefix_of(rows, row, shape),
        .cap = static_cast<float>(shape.score_cap),
        .drops = shape.dropout.active(),
        .drop = drop_rule(shape.dropout.probability),
    };
    for (int64_t kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      groups.push_back({rows.bounds[row], tokens, kv_head, tokens * shape.heads / shape.kv_heads, rule, &rows});
    }
  }
  std::ranges::sort(groups, [](const Group& a, const Group& b) { return a.tokens > b.tokens; });
  return groups;
}

struct Operands {
  Elements qkv;
  Elements out;
  Elements d_out;  // Not read by the forward.
  Elements log_sums;
};

// One thread's tiles, and what it does with them. Rows of d elements lie `width_` apart.
class Worker {
 public:
  // `memory` has cpu_attention_elements(d, longest_row).
  Worker(const Operands& operands, const AttentionShape& shape, DType type, float* memory, int64_t longest_row)
      : x_(operands),
        shape_(shape),
        loops_(kernels::tile_kernels(type)),
        dropout_keys_(shape.dropout.active() ? shape.dropout.keys.const_data_ptr<int32_t>() : nullptr),
        scale_(static_cast<float>(score_scale(shape))),
        group_heads_(shape.heads / shape.kv_heads),
        d_(shape.head_dim),
        width_(round_up(d_, kernels::kWidestVector)) {
    static_assert((5 * kQueryBlock + 2 * kKeyBlock) * 4096 <= cpu_attention_elements(4096, 0));
    static_assert((5 * kQueryBlock + 2 * kKeyBlock) * 16 + 2 * kKeyBlock * kStrip <= cpu_attention_elements(16, 0));
    const auto take = [&](int64_t elements) { return std::exchange(memory, memory + elements); };
    for (float** tile : {&queries_, &query_lanes_, &upstream_, &upstream_lanes_, &results_}) {
      *tile = take(kQueryBlock * width_);
    }
    for (float** tile : {&keys_, &values_}) *tile = take(kKeyBlock * width_);
    for (float** tile : {&weights_, &d_scores_}) *tile = take(kKeyBlock * kStrip);
    for (float** tile : {&d_keys_, &d_values_}) *tile = take(longest_row * width_);
  }

  void forward(const Group& group, Range block) {
    load_queries(group, block);
    for_each_tile(group, block, [&](int64_t first, int64_t count, Range keys, int64_t offset) {
      QueryStrip& strip = strips_[first / kStrip];
      const kernels::Rows<float> results{results_ + first * width_, width_};
      scores(weights_, keys_ + offset, query_lanes_ + first * width_, keys.size());
      loops_.fold_scores(weights_, strip, keys.first, keys.size(), group.rule);
      loops_.scale_rows(results, strip.shrinkage.data(), count, d_);
      loops_.multiply(results, {weights_, 1, kStrip}, {values_ + offset, width_}, count, keys.size(), d_, true);
    });
    for_each_query(group, block, [&](int64_t i, int64_t token, int64_t head) {
      const QueryStrip& strip = strips_[i / kStrip];
      const float sum = strip.sums[i % kStrip];
      loops_.narrow({x_.out.row(token, head * d_), 0}, {results_ + i * width_, 0}, 1, d_, 1 / sum);
      log_sum(token, head) = strip.largest[i % kStrip] + std::log(sum);
    });
  }

  // Takes every `parts`-th block. It overwrites those queries with their gradient, and keeps its share of the keys'.
  void backward(const Group& group, int64_t part, int64_t parts) {
    std::fill_n(d_keys_, group.tokens * width_, 0.0F);
    std::fill_n(d_values_, group.tokens * width_, 0.0F);
    for (int64_t block = part; block < group.blocks(); block += parts) block_backward(group, group.block(block));
  }

  void add_key_gradients(const Worker& other, Range keys) const {
    const auto add = kernels::pair_kernels(DType::kFloat32, DType::kFloat32).add;
    const int64_t offset = keys.first * width_;
    add(d_keys_ + offset, other.d_keys_ + offset, keys.size() * width_);
    add(d_values_ + offset, other.d_values_ + offset, keys.size() * width_);
  }

  // Only once all parts are done with the keys and values.
  void store_key_gradients(const Group& group, Range keys) const {
    const int64_t offset = keys.first * width_;
    loops_.narrow({key(group, keys.first), x_.qkv.stride()}, {d_keys_ + offset, width_}, keys.size(), d_, 1);
    loops_.narrow({value(group, keys.first), x_.qkv.stride()}, {d_values_ + offset, width_}, keys.size(), d_, 1);
  }

 private:
  void block_backward(const Group& group, Range block) {
    load_queries(group, block);
    load_upstream(group, block);
    for_each_tile(group, block, [&](int64_t first, int64_t count, Range keys, int64_t offset) {
      const int64_t at = first * width_;
      const int64_t n = keys.size();
      scores(weights_, keys_ + offset, query_lanes_ + at, n);
      scores(d_scores_, values_ + offset, upstream_lanes_ + at, n);
      loops_.scores_backward(weights_, d_scores_, strips_[first / kStrip], keys.first, n, group.rule);
      loops_.multiply({d_values_ + keys.first * width_, width_}, {weights_, kStrip, 1}, {upstream_ + at, width_}, n,
                      count, d_, true);
      loops_.multiply({d_keys_ + keys.first * width_, width_}, {d_scores_, kStrip, 1}, {queries_ + at, width_}, n,
                      count, d_, true);
      loops_.multiply({results_ + at, width_}, {d_scores_, 1, kStrip}, {keys_ + offset, width_}, count, n, d_, true);
    });
    for_each_query(group, block, [&](int64_t i, int64_t token, int64_t head) {
      loops_.narrow({x_.qkv.row(token, head * d_), 0}, {results_ + i * width_, 0}, 1, d_, scale_);
    });
  }

  void* key(const Group& group, int64_t position) const {
    return x_.qkv.row(group.first_token + position, (shape_.heads + group.kv_head) * d_);
  }
  void* value(const Group& group, int64_t position) const {
    return x_.qkv.row(group.first_token + position, (shape_.heads + shape_.kv_heads + group.kv_head) * d_);
  }
  float& log_sum(int64_t token, int64_t head) const { return *static_cast<float*>(x_.log_sums.row(head, token)); }

  // Calls body(index in the block, token in the pack, head).
  template <class Body>
  void for_each_query(const Group& group, Range block, const Body& body) const {
    int64_t token = group.first_token + block.first / group_heads_;
    int64_t member = block.first % group_heads_;
    for (int64_t i = 0; i < block.size(); ++i) {
      body(i, token, group.kv_head * group_heads_ + member);
      if (++member < group_heads_) continue;
      member = 0;
      ++token;
    }
  }

  // From the first to the last key that any of the queries sees.
  Range keys_seen(const Group& group, Range queries) const {
    const int64_t oldest = queries.first / group_heads_ - group.rule.window + 1;
    return {group.rule.prefix > 0 ? 0 : std::max<int64_t>(oldest, 0),
            std::max<int64_t>(group.last_key((queries.end - 1) / group_heads_) + 1, group.rule.prefix)};
  }

  // Loads each block of keys, and for each strip that sees some of them calls
  // body(its first query in the block, its queries, those keys, their offset in keys_ and values_).
  template <class Body>
  void for_each_tile(const Group& group, Range block, const Body& body) {
    const Range all = keys_seen(group, block);
    for (int64_t first_key = all.first; first_key < all.end; first_key += kKeyBlock) {
      const int64_t loaded = std::min(kKeyBlock, all.end - first_key);
      loops_.widen({keys_, width_}, {key(group, first_key), x_.qkv.stride()}, loaded, d_, 1);
      loops_.widen({values_, width_}, {value(group, first_key), x_.qkv.stride()}, loaded, d_, 1);
      for (int64_t first = block.first; first < block.end; first += kStrip) {
        const Range strip{first, std::min(first + kStrip, block.end)};
        const Range seen = keys_seen(group, strip);
        const Range keys{std::max(seen.first, first_key), std::min(seen.end, first_key + loaded)};
        if (keys.size() > 0) body(first - block.first, strip.size(), keys, (keys.first - first_key) * width_);
      }
    }
  }

  // to[keys,kStrip] = rows[keys,d] lanes[d,kStrip]
  void scores(float* to, const float* rows, const float* lanes, int64_t keys) const {
    loops_.multiply({to, kStrip}, {rows, width_, 1}, {lanes, kStrip}, keys, d_, kStrip, false);
  }

  // Transposes each strip of rows[count,d]. The last one's spare lanes are 0, and their results are never read.
  void to_lanes(float* lanes, float* rows, int64_t count) const {
    std::fill(rows + count * width_, rows + round_up(count, kStrip) * width_, 0.0F);
    for (int64_t first = 0; first < count; first += kStrip) {
      loops_.transpose({lanes + first * width_, kStrip}, {rows + first * width_, width_}, kStrip, d_);
    }
  }

  // Of one head, some tokens after `token`.
  void prefetch(const Group& group, const Elements& x, int64_t token, int64_t head) const {
    constexpr int64_t kTokensAhead = 4;
    if (token + kTokensAhead >= group.first_token + group.tokens) return;
    for (int64_t i = 0; i < d_; i += 16) __builtin_prefetch(x.row(token + kTokensAhead, head * d_ + i));
  }

  void load_queries(const Group& group, Range block) {
    strips_ = {};
    for (QueryStrip& strip : strips_) strip.largest.fill(std::numeric_limits<float>::lowest());
    std::fill_n(results_, block.size() * width_, 0.0F);
    const int32_t site = site_index(shape_.dropout.site);
    for_each_query(group, block, [&](int64_t i, int64_t token, int64_t head) {
      QueryStrip& strip = strips_[i / kStrip];
      prefetch(group, x_.qkv, token, head);
      loops_.widen({queries_ + i * width_, 0}, {x_.qkv.row(token, head * d_), 0}, 1, d_, scale_);
      strip.positions[i % kStrip] = token - group.first_token;
      strip.last_keys[i % kStrip] = group.last_key(token - group.first_token);
      if (dropout_keys_ != nullptr) strip.seeds[i % kStrip] = draw(draw(dropout_keys_[token], site), head);
    });
    to_lanes(query_lanes_, queries_, block.size());
  }

  void load_upstream(const Group& group, Range block) {
    float* out = keys_;  // Free until the first tile.
    for_each_query(group, block, [&](int64_t i, int64_t token, int64_t head) {
      QueryStrip& strip = strips_[i / kStrip];
      prefetch(group, x_.d_out, token, head);
      prefetch(group, x_.out, token, head);
      loops_.widen({upstream_ + i * width_, 0}, {x_.d_out.row(token, head * d_), 0}, 1, d_, 1);
      loops_.widen({out, 0}, {x_.out.row(token, head * d_), 0}, 1, d_, 1);
      strip.mean_d_weights[i % kStrip] = loops_.dot(out, upstream_ + i * width_, d_);
      strip.log_sums[i % kStrip] = log_sum(token, head);
    });
    to_lanes(upstream_lanes_, upstream_, block.size());
  }

  Operands x_;
  const AttentionShape& shape_;
  kernels::TileKernels loops_;
  const int32_t* dropout_keys_;
  float scale_;
  int64_t group_heads_;
  int64_t d_;
  int64_t width_;

  std::array<QueryStrip, kQueryBlock / kStrip> strips_{};
  float* queries_;         // [kQueryBlock,d], scaled.
  float* query_lanes_;     // The same, as [d,kStrip] for each strip.
  float* upstream_;        // d_out, like queries_.
  float* upstream_lanes_;  // Like query_lanes_.
  float* results_;         // [kQueryBlock,d]: out, or the queries' gradient.
  float* keys_;            // [kKeyBlock,d]
  float* values_;          // [kKeyBlock,d]
  float* weights_;         // [kKeyBlock,kStrip]
  float* d_scores_;        // [kKeyBlock,kStrip]
  float* d_keys_;          // [row,d]
  float* d_values_;        // [row,d]
};

// A worker for each thread.
class Team {
 public:
  Team(const Tensor& qkv, const Operands& operands, const AttentionShape& shape, int64_t longest_row)
      : memory_(
            qkv.new_empty({at::get_num_threads(), cpu_attention_elements(shape.head_dim, longest_row)}, at::kFloat)) {
    workers_.reserve(memory_.size(0));
    for (int64_t i = 0; i < memory_.size(0); ++i) {
      workers_.emplace_back(operands, shape, dtype_of(qkv), memory_.data_ptr<float>() + i * memory_.size(1),
                            longest_row);
    }
  }

  int64_t size() const { return std::ssize(workers_); }
  Worker& operator[](int64_t i) { return workers_[i]; }

  // Calls body(i) for each i below `count`, on as many threads.
  static void together(int64_t count, c10::function_ref<void(int64_t)> body) {
    at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body(i);
    });
  }

  // Gives each task to the next worker that is free. A task's result does not depend on which that is.
  void deal(int64_t tasks, c10::function_ref<void(Worker&, int64_t)> body) {
    std::atomic<int64_t> next = 0;
    together(std::min(tasks, size()), [&](int64_t i) {
      for (int64_t task = next++; task < tasks; task = next++) body(workers_[i], task);
    });
  }

 private:
  Tensor memory_;
  std::vector<Worker> workers_;
};

// Several workers on one group, whose sums for the keys are then added in a fixed order.
void shared_backward(Team& team, const Group& group, int64_t parts) {
  Team::together(parts, [&](int64_t part) { team[part].backward(group, part, parts); });
  Team::together(parts, [&](int64_t part) {
    const Range keys{group.tokens * part / parts, group.tokens * (part + 1) / parts};
    for (int64_t other = 1; other < parts; ++other) team[0].add_key_gradients(team[other], keys);
    team[0].store_key_gradients(group, keys);
  });
}

}  // namespace

void attention(const Tensor& out, const Tensor& log_sums, const Tensor& qkv, const PackedRows& rows,
               const AttentionShape& shape) {
  const std::vector<Group> groups = groups_of(rows, shape);
  std::vector<std::pair<const Group*, Range>> blocks;
  for (const Group& group : groups) {
    for (int64_t block = group.blocks() - 1; block >= 0; --block) blocks.emplace_back(&group, group.block(block));
  }
  Team team(qkv, {Elements(qkv), Elements(out), Elements(out), Elements(log_sums)}, shape, 0);
  team.deal(std::ssize(blocks), [&](Worker& worker, int64_t i) { worker.forward(*blocks[i].first, blocks[i].second); });
}

void attention_backward(const Tensor& qkv, const Tensor& d_out, const Tensor& out, const Tensor& log_sums,
                        const PackedRows& rows, const AttentionShape& shape) {
  const std::vector<Group> groups = groups_of(rows, shape);
  Team team(qkv, {Elements(qkv), Elements(out), Elements(d_out), Elements(log_sums)}, shape, groups.front().tokens);
  int64_t total = 0;
  for (const Group& group : groups) total += group.cost();
  // A group is shared if the other threads would have to wait for it.
  std::vector<const Group*> whole;
  for (const Group& group : groups) {
    const int64_t parts = std::min(team.size(), group.blocks());
    if (parts > 1 && 2 * parts * group.cost() > total) {
      shared_backward(team, group, parts);
    } else {
      whole.push_back(&group);
    }
  }
  team.deal(std::ssize(whole), [&](Worker& worker, int64_t i) {
    worker.backward(*whole[i], 0, 1);
    worker.store_key_gradients(*whole[i], {0, whole[i]->tokens});
  });
}

}  // namespace shardfit::ops::cpu
