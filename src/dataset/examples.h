// What batch settings count. An example is one row, unless rows are packed or are the texts of an embedding example.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "dataset/dealing.h"

namespace shardfit {

struct Examples {
  // Example i has rows[starts[i]] up to rows[starts[i + 1]]. If `starts` is empty, it is row i alone.
  // For embeddings these are the anchor, its positive or its pair, then its negatives; equal texts are one row.
  std::vector<int64_t> starts;
  RowList rows;
  std::vector<float> scores;  // For each example its label, rating or margin, if the loss takes one.

  int64_t count(int64_t row_count) const { return starts.empty() ? row_count : std::ssize(starts) - 1; }

  std::span<const int64_t> rows_of(int64_t example) const {  // Only if `starts` is not empty.
    return std::span(rows).subspan(starts[example], starts[example + 1] - starts[example]);
  }

  // Rated answers are one row each, and are followed by as many rows in which their prompts have other answers.
  int64_t kl_row(int64_t example) const { return std::ssize(rows) + example; }

  // The rows of those examples, in order, with any repeats.
  RowList flatten(const RowList& examples) const {
    if (starts.empty()) return examples;
    RowList all;
    for (const int64_t example : examples) {
      const auto own = rows_of(example);
      all.insert(all.end(), own.begin(), own.end());
    }
    return all;
  }

  Bytes memory() const { return Bytes{8} * (std::ssize(starts) + std::ssize(rows)) + Bytes{4} * std::ssize(scores); }
};

// Sorted, without repeats.
inline RowList distinct_rows(RowList rows) {
  std::ranges::sort(rows);
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  return rows;
}

}  // namespace shardfit
