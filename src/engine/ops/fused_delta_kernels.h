// The delta rule, on the terms of ops/fused_kernels.h. The letters are those of ops/delta_rule.h.
// Only the two scans take a row's chunks in turn. The other three kernels take all chunks at once.
#pragma once

#include "ops/fused_gate_kernels.h"
#include "ops/fused_square_kernels.h"

namespace shardfit::ops::fused {
namespace delta {

using square::kSide;
using square::Matrix;
using square::Sums;

static_assert(kChunkTokens == kSide, "A chunk's triangle is one square.");

// Some tokens of a row.
struct Span {
  Index row_begin;
  Index row_end;
  Index first;

  bool exists() const { return first >= row_begin && first < row_end; }
};

inline Span row_span(const RowBounds& rows, Index row) {
  return {row_start(rows, row), row_start(rows, row + 1), row_start(rows, row)};
}

// Chunks are numbered without a table: a row's start at its first token / kChunkTokens + its index. Some numbers stay
// unused.
inline Index chunk_numbers(const RowBounds& rows) { return rows.tokens / kChunkTokens + rows.count; }

inline Span chunk_at(const RowBounds& rows, Index number) {
  const auto first_number = [&](Index row) { return row_start(rows, row) / kChunkTokens + row; };
  const Index row = last_row_within(rows, number, first_number);
  Span span = row_span(rows, row);
  span.first += (number - first_number(row)) * kChunkTokens;
  return span;
}

inline int strips_of(const DeltaWork& work) { return (work.value_dim + kSide - 1) / kSide; }

// Views of one chunk of one value head.
template <class T>
struct Chunk {
  const DeltaWork& work;
  Span span;
  int own;  // The head, among those of the launch.

  int tokens() const { return square::at_most_a_side(span.row_end - span.first); }
  int head() const { return work.first_head + own; }
  int key_head() const { return head() / (work.value_heads / work.key_heads); }
  Index keys_width() const { return static_cast<Index>(work.key_heads) * work.key_dim; }
  Index values_width() const { return static_cast<Index>(work.value_heads) * work.value_dim; }

  Matrix<T> operand(void* all, Index stride, Index column, int width) const {
    return {static_cast<T*>(all) + span.first * stride + column, static_cast<int>(stride), tokens(), width};
  }
  Matrix<T> in_qkv(Index column, int width) const {
    return operand(work.qkv, 2 * keys_width() + values_width(), column, width);
  }
  Matrix<T> q() const { return in_qkv(key_head() * work.key_dim, work.key_dim); }
  Matrix<T> k() const { return in_qkv(keys_width() + key_head() * work.key_dim, work.key_dim); }
  Matrix<T> v() const { return in_qkv(2 * keys_width() + head() * work.value_dim, work.value_dim); }
  Matrix<T> out() const { return operand(work.out, values_width(), head() * work.value_dim, work.value_dim); }
  T& b(int token) const { return operand(work.gates, work.gates_stride, head(), 1)(token, 0); }
  T& a(int token) const { return (&b(token))[work.value_heads]; }

  float rate() const { return expf(widen(static_cast<const T*>(work.log_rates)[head()])); }
  float shifted(int token) const { return widen(a(token)) + widen(static_cast<const T*>(work.biases)[head()]); }
  float g(int token) const { return -rate() * (fmaxf(shifted(token), 0) + log1pf(expf(-fabsf(shifted(token))))); }

  float* factors(DeltaFactor kind) const {
    return work.factors + (own * kFactorKinds + kind) * work.rows.tokens + span.first;
  }
  float whole_decay() const { return factors(kOfEntry)[tokens() - 1]; }
  float decay(int to, int from) const {
    const float* high = factors(kOfDecayHigh);
    const float* low = factors(kOfDecayLow);
    return from > to ? 0 : expf((high[to] - high[from]) + (low[to] - low[from]));
  }

  Matrix<float> temporary(float* all, int stride, int width) const {
    return {all + (own * work.rows.tokens + span.first) * stride, stride, tokens(), width};
  }
  Matrix<float> triangle(float* all) const { return temporary(all, kChunkTokens, tokens()); }
  Matrix<float> writes() const { return temporary(work.writes, work.value_dim, work.value_dim); }
  Matrix<float> d_values() const { return temporary(work.d_values, work.value_dim, work.value_dim); }

  // The states on either side, and their gradients. Where there is none, data is null.
  Matrix<float> state_in(const float* all, Index index) const {
    float* data = all != nullptr ? const_cast<float*>(all) + index * work.key_dim * work.value_dim : nullptr;
    return {data, work.value_dim, work.key_dim, work.value_dim};
  }
  Matrix<float> between(float* all, Index token, const float* at_the_ends) const {
    if (token == span.row_begin || token >= span.row_end) return state_in(at_the_ends, head());
    return state_in(all, own * ((work.rows.tokens - 1) / kChunkTokens) + token / kChunkTokens - 1);
  }
  Matrix<float> state() const { return between(work.states, span.first, work.first_state); }
  Matrix<float> next() const { return between(work.states, span.first + kChunkTokens, work.last_state); }
  Matrix<float> d_state() const { return between(work.d_states, span.first, nullptr); }
  Matrix<float> d_next() const { return between(work.d_states, span.first + kChunkTokens, nullptr); }
};

// Thread i gets the sum of body(i, column) over the columns.
template <class T, class Body>
float sum_along_rows(int rows, int columns, const Body& body) {
  Sums<T> sums(rows, columns);
  for (int first = 0; first < columns; first += kSide) {
    sums.for_each(
        [&](int row, int column, float& sum) { sum += first + column < columns ? body(row, first + column) : 0; });
  }
  return sums.row_sum();
}

template <class T>
void write_factors(const Chunk<T>& chunk) {
  __shared__ float g[kChunkTokens];
  const int token = static_cast<int>(threadIdx.x);
  const int tokens = chunk.tokens();
  const auto squares = [&](const Matrix<T>& x) {
    return sum_along_rows<T>(tokens, x.columns, [&](int i, int j) { return widen(x(i, j)) * widen(x(i, j)); }) + 1e-6F;
  };
  if (token < tokens) g[token] = chunk.g(token);
  const float query = 1 / sqrtf(squares(chunk.q()) * static_cast<float>(chunk.work.key_dim));
  const float key = 1 / sqrtf(squares(chunk.k()));
  if (token >= tokens) return;
  double so_far = 0;
  float after = 0;
  for (int i = 0; i <= token; ++i) so_far += g[i];
  for (int i = token + 1; i < tokens; ++i) after += g[i];
  const auto high = static_cast<float>(so_far);
  const float beta = logistic(widen(chunk.b(token)));
  const float e = expf(high);
  const float f = expf(after);
  const float all[kFactorKinds] = {query,
                                   key,
                                   beta,
                                   e,
                                   e * query,
                                   -e * key,
                                   f * key,
                                   f * beta * key,
                                   f * beta,
                                   high,
                                   static_cast<float>(so_far - high)};
  SHARDFIT_EACH_LANE(kind, kFactorKinds) chunk.factors(static_cast<DeltaFactor>(kind))[token] = all[kind];
}

template <class T>
void write_triangles(const Chunk<T>& chunk) {
  const DeltaWork& work = chunk.work;
  const int tokens = chunk.tokens();
  const Matrix<T> keys = chunk.k().times(chunk.factors(kOfKey));
  Sums<T> scores(tokens, tokens);
  Sums<T> overlaps(tokens, tokens);
  scores.add(chunk.q().times(chunk.factors(kOfQuery)), keys.turned());
  overlaps.add(keys, keys.turned());
  scores.for_each(overlaps, [&](int i, int j, float score, float& overlap) {
    const float decay = chunk.decay(i, j);
    overlap = j < i ? overlap * decay : 0;
    chunk.triangle(work.scores)(i, j) = score * decay;
    if (work.overlaps != nullptr) chunk.triangle(work.overlaps)(i, j) = overlap;
    overlap *= chunk.factors(kOfBeta)[j];
  });

  // Forward substitution, with a thread for each column.
  const Matrix<float> system = overlaps.shared();
  const Matrix<float> inverse{square::shared_square(1), kSide, tokens, tokens};
  const int column = static_cast<int>(threadIdx.x);
  for (int i = 0; i < tokens && column < tokens; ++i) {
    float value = i == column ? 1 : 0;
    for (int j = 0; j < i; ++j) value -= system(i, j) * inverse(j, column);
    inverse(i, column) = value;
    chunk.triangle(work.inverses)(i, column) = value;
  }
}

// Calls body(a row's first chunk, the first column of a strip) for each scan that this block has.
template <class T, class Body>
void for_each_scan(const DeltaWork& work, const Body& body) {
  const Index strips = strips_of(work);
  for (Index item = blockIdx.x; item < work.rows.count * work.heads * strips; item += gridDim.x) {
    const Span row = row_span(work.rows, item / strips / work.heads);
    body(Chunk<T>{work, row, static_cast<int>(item / strips % work.heads)}, static_cast<int>(item % strips) * kSide);
  }
}

// One strip of a state: to = decay * from + what add(sums, first row) adds.
template <class T, class Add>
void carry(const Matrix<float>& to, const Matrix<float>& from, float decay, int strip, const Add& add) {
  for (int row = 0; to.data != nullptr && row < to.rows; row += kSide) {
    Sums<T> sums(to.rows - row, to.columns - strip);
    add(sums, row);
    sums.for_each([&](int i, int j, float sum) {
      to(row + i, strip + j) = from.data != nullptr ? sum + decay * from(row + i, strip + j) : sum;
    });
  }
}

// A block's sums over the value heads of one key head.
struct KeySums {
  Matrix<float> a;
  Matrix<float> b;
  Matrix<float> d_q;
  Matrix<float> d_k;
};

// Adds A and B to their sums. Thread t gets their part of dg_t.
template <class T>
float triangles_backward(const Chunk<T>& chunk, const KeySums& of_key) {
  const int tokens = chunk.tokens();
  const auto u_turned = chunk.writes().times(chunk.factors(kOfBeta)).turned();
  Sums<T> a(tokens, tokens);
  Sums<T> b(tokens, tokens);
  a.add(chunk.out(), u_turned);
  b.add(chunk.d_values(), u_turned);
  a.for_each(b, [&](int i, int j, float& of_scores, float of_overlaps) {
    const float decay = chunk.decay(i, j);
    of_key.a(i, j) += of_scores * decay;
    of_key.b(i, j) -= j < i ? of_overlaps * decay : 0;
    of_scores =
        of_scores * chunk.triangle(chunk.work.scores)(i, j) - of_overlaps * chunk.triangle(chunk.work.overlaps)(i, j);
  });
  const Matrix<float> terms = a.shared();
  const int own = static_cast<int>(threadIdx.x);
  for (int i = tokens - 2; i > own; --i) terms(i, own) += terms(i + 1, own);
  __syncthreads();
  float spanning = 0;
  for (int j = 0; own < tokens && j < own; ++j) spanning += terms(own, j);
  return spanning;
}

// d_x += sign * left state'. Thread i gets row i of that times row i of x.
template <class T, class Left>
float add_through_state(const Matrix<float>& d_x, float sign, const Matrix<Left>& left, const Matrix<float>& state,
                        const Matrix<T>& x) {
  if (state.data == nullptr) return 0;
  Sums<T> dots(x.rows, x.columns);
  for (int first = 0; first < x.columns; first += kSide) {
    Sums<T> sums(x.rows, x.columns - first);
    sums.add(left, state.from_row(first).turned()).for_each(dots, [&](int i, int j, float sum, float& dot) {
      d_x(i, first + j) += sign * sum;
      dot += sign * sum * widen(x(i, first + j)) * x.scales[i];
    });
  }
  return dots.row_sum();
}

template <class T>
void value_head_backward(const Chunk<T>& chunk, const KeySums& of_key, float* terms) {
  __shared__ float entering[kChunkTokens];
  __shared__ float leaving[kChunkTokens];
  const DeltaWork& work = chunk.work;
  const int token = static_cast<int>(threadIdx.x);
  const int tokens = chunk.tokens();
  const Matrix<T> queries = chunk.q().times(chunk.factors(kOfQuery));
  const Matrix<T> keys = chunk.k().times(chunk.factors(kOfKey));
  const Matrix<float> state = chunk.state(), d_next = chunk.d_next();
  const Matrix<float> writes = chunk.writes(), d_values = chunk.d_values();

  float d_g = triangles_backward(chunk, of_key);
  float read = add_through_state(of_key.d_q, 1, chunk.out().times(chunk.factors(kOfEntry)), state, queries);
  read += add_through_state(of_key.d_k, -1, d_values.times(chunk.factors(kOfEntry)), state, keys);
  const float written = add_through_state(of_key.d_k, 1, writes.times(chunk.factors(kOfWriteLeaving)), d_next, keys);
  if (token < tokens) {
    entering[token] = read;
    leaving[token] = written;
  }
  if (state.data != nullptr && d_next.data != nullptr) {
    float sum = 0;
    for (int i = token; i < work.key_dim * work.value_dim; i += kMostThreads) sum += state.data[i] * d_next.data[i];
    d_g += chunk.whole_decay() * block_sum(sum);
  }
  const float d_beta =
      sum_along_rows<T>(tokens, work.value_dim, [&](int i, int j) { return d_values(i, j) * writes(i, j); });
  if (token >= tokens) return;
  for (int i = 0; i < tokens; ++i) d_g += i < token ? leaving[i] : entering[i];
  const float d_a = -d_g * chunk.rate() * logistic(chunk.shifted(token));
  terms += (chunk.span.first + token) * 2 * work.value_heads + chunk.head();
  terms[0] = d_g * chunk.g(token);
  terms[work.value_heads] = d_a;
  narrow(chunk.a(token), d_a);
  narrow(chunk.b(token), d_beta * logistic(-widen(chunk.b(token))));
}

// x becomes its gradient, given that of x times its scales, which leave a row the length 1 / sqrt(inverse_square).
template <class T>
void write_through_norm(const Matrix<T>& x, const Matrix<float>& d_scaled, float inverse_square) {
  __shared__ float along[kChunkTokens];
  const int token = static_cast<int>(threadIdx.x);
  const float dot = sum_along_rows<T>(x.rows, x.columns, [&](int i, int j) { return widen(x(i, j)) * d_scaled(i, j); });
  if (token < x.rows) along[token] = dot * x.scales[token] * x.scales[token] * inverse_square;
  __syncthreads();
  for (int item = token; item < x.rows * x.columns; item += kMostThreads) {
    const int i = item / x.columns, j = item % x.columns;
    narrow(x(i, j), (d_scaled(i, j) - widen(x(i, j)) * along[i]) * x.scales[i]);
  }
}

template <class T>
void key_head_backward(const Chunk<T>& chunk, const KeySums& of_key) {
  const Matrix<T> queries = chunk.q().times(chunk.factors(kOfQuery));
  const Matrix<T> keys = chunk.k().times(chunk.factors(kOfKey));
  for (int first = 0; first < keys.columns; first += kSide) {
    Sums<T> d_q(keys.rows, keys.columns - first);
    Sums<T> d_k = d_q;
    d_q.add(of_key.a, keys.strip(first));
    d_k.add(of_key.a.turned(), queries.strip(first));
    d_k.add(of_key.b, keys.strip(first)).add(of_key.b.turned(), keys.strip(first));
    d_q.for_each(d_k, [&](int i, int j, float of_query, float of_keys) {
      of_key.d_q(i, first + j) += of_query;
      of_key.d_k(i, first + j) += of_keys;
    });
  }
  write_through_norm(queries, of_key.d_q, static_cast<float>(keys.columns));
  write_through_norm(keys, of_key.d_k, 1);
}

}  // namespace delta

template <class T>
void run(const DeltaPrepare& a) {
  const DeltaWork& work = a.work;
  for (Index item = blockIdx.x; item < delta::chunk_numbers(work.rows) * work.heads; item += gridDim.x) {
    const delta::Chunk<T> chunk{work, delta::chunk_at(work.rows, item / work.heads),
                                static_cast<int>(item % work.heads)};
    if (!chunk.span.exists()) continue;
    delta::write_factors(chunk);
    delta::write_triangles(chunk);
  }
}

template <class T>
void run(const DeltaScan& a) {
  delta::for_each_scan<T>(a.work, [&](delta::Chunk<T> chunk, int strip) {
    for (; chunk.span.exists(); chunk.span.first += kChunkTokens) {
      const square::Matrix<float> state = chunk.state(), writes = chunk.writes().strip(strip);
      const square::Matrix<T> values = chunk.v().strip(strip);
      square::Sums<T> missing(writes.rows, writes.columns);
      square::Sums<T> solved = missing;
      if (state.data != nullptr) missing.add(chunk.k().times(chunk.factors(kOfKeyReading)), state.strip(strip));
      missing.for_each([&](int i, int j, float sum) { writes(i, j) = sum + widen(values(i, j)); });
      solved.add(chunk.triangle(a.work.inverses), writes).write(writes);
      delta::carry<T>(chunk.next(), state, chunk.whole_decay(), strip, [&](square::Sums<T>& sums, int row) {
        sums.add(chunk.k().times(chunk.factors(kOfKeyWriting)).strip(row).turned(), writes);
      });
    }
  });
}

template <class T>
void run(const DeltaOutput& a) {
  const DeltaWork& work = a.work;
  const Index strips = delta::strips_of(work);
  for (Index item = blockIdx.x; item < delta::chunk_numbers(work.rows) * work.heads * strips; item += gridDim.x) {
    const delta::Chunk<T> chunk{work, delta::chunk_at(work.rows, item / strips / work.heads),
                                static_cast<int>(item / strips % work.heads)};
    if (!chunk.span.exists()) continue;
    const int strip = static_cast<int>(item % strips) * square::kSide;
    const square::Matrix<float> state = chunk.state();
    const square::Matrix<T> out = chunk.out().strip(strip);
    square::Sums<T> sums(out.rows, out.columns);
    if (state.data != nullptr) sums.add(chunk.q().times(chunk.factors(kOfQueryReading)), state.strip(strip));
    sums.add(chunk.triangle(work.scores), chunk.writes().times(chunk.factors(kOfBeta)).strip(strip)).write(out);
  }
}

template <class T>
void run(const DeltaScanBackward& a) {
  delta::for_each_scan<T>(a.work, [&](delta::Chunk<T> chunk, int strip) {
    chunk.span.first += (chunk.span.row_end - 1 - chunk.span.first) / kChunkTokens * kChunkTokens;
    for (; chunk.span.exists(); chunk.span.first -= kChunkTokens) {
      const square::Matrix<float> d_next = chunk.d_next(), d_values = chunk.d_values().strip(strip);
      const square::Matrix<T> d_out = chunk.out().strip(strip);
      square::Sums<T> d_u(d_out.rows, d_out.columns);
      square::Sums<T> solved = d_u;
      if (d_next.data != nullptr) d_u.add(chunk.k().times(chunk.factors(kOfKeyLeaving)), d_next.strip(strip));
      d_u.add(chunk.triangle(a.work.scores).turned(), d_out).write(d_values);
      solved.add(chunk.triangle(a.work.inverses).turned(), d_values.times(chunk.factors(kOfBeta))).write(d_values);
      solved.write(chunk.v().strip(strip));
      delta::carry<T>(chunk.d_state(), d_next, chunk.whole_decay(), strip, [&](square::Sums<T>& sums, int row) {
        sums.add(chunk.q().times(chunk.factors(kOfQueryReading)).strip(row).turned(), d_out);
        sums.add(chunk.k().times(chunk.factors(kOfKeyReading)).strip(row).turned(), d_values);
      });
    }
  });
}

template <class T>
void run(const DeltaGradients& a) {
  const DeltaWork& work = a.work;
  const int sharers = work.value_heads / work.key_heads;
  const int key_heads = work.heads / sharers;
  const int width = 2 * (kChunkTokens + work.key_dim);
  float* own = a.of_blocks + static_cast<Index>(blockIdx.x) * kChunkTokens * width;
  for (Index item = blockIdx.x; item < delta::chunk_numbers(work.rows) * key_heads; item += gridDim.x) {
    const delta::Chunk<T> chunk{work, delta::chunk_at(work.rows, item / key_heads),
                                static_cast<int>(item % key_heads) * sharers};
    if (!chunk.span.exists()) continue;
    const int tokens = chunk.tokens();
    const delta::KeySums of_key{{own, width, tokens, tokens},
                                {own + kChunkTokens, width, tokens, tokens},
                                {own + 2 * kChunkTokens, width, tokens, work.key_dim},
                                {own + 2 * kChunkTokens + work.key_dim, width, tokens, work.key_dim}};
    __syncthreads();  // The last chunk's sums have been read.
    for (int i = static_cast<int>(threadIdx.x); i < tokens * width; i += kMostThreads) own[i] = 0;
    for (int sharer = 0; sharer < sharers; ++sharer) {
      delta::value_head_backward(delta::Chunk<T>{work, chunk.span, chunk.own + sharer}, of_key, a.terms);
    }
    delta::key_head_backward(chunk, of_key);
  }
}

}  // namespace shardfit::ops::fused
