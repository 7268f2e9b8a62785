// A job's rows as the model sees them.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "config/job.h"
#include "data/examples.h"
#include "tokenizer/tokenizer.h"

namespace shardfit {

constexpr int32_t kNoLabel = -100;

// The positions t of a row whose labels[t + 1] is not kNoLabel.
int32_t count_targets(std::span<const int32_t> labels);

// Rows of tokens, stored back to back. Labels are not shifted: position t is scored against labels[t + 1].
class TokenRows {
 public:
  void add(std::span<const int32_t> ids, std::span<const int32_t> labels, const std::string& file, int64_t line);
  TokenRows select(const RowList& rows) const;  // A copy of those rows, in that order, with no spare capacity.

  int64_t count() const { return std::ssize(sizes_); }
  std::span<const int32_t> ids(int64_t row) const;
  std::span<const int32_t> labels(int64_t row) const;
  const std::vector<RowSize>& sizes() const { return sizes_; }
  std::string origin(int64_t row) const;  // "data/file.json:12"
  Bytes memory() const;                   // What this object holds on the heap.

 private:
  struct Place {
    int64_t first_token;
    int64_t line;
    int32_t file;
  };
  void append(std::span<const int32_t> ids, std::span<const int32_t> labels, int64_t line, int32_t file);

  std::vector<int32_t> ids_;
  std::vector<int32_t> labels_;
  std::vector<RowSize> sizes_;
  std::vector<Place> places_;
  std::vector<std::string> files_;
};

// What the saved model needs so that it is prompted, and stops, as it was trained.
struct ChatFormat {
  SpecialTokens special_tokens;  // After the template's replacements.
  int32_t pad_id = 0;
  std::vector<int32_t> stop_ids;  // eos first.
  std::string jinja;              // Renders a conversation as the training rows were rendered.
};

struct Dataset {
  TokenRows train;  // In the order that the step schedule indexes. Every row has at least one target.
  TokenRows evaluation;
  Examples train_examples;
  Examples evaluation_examples;
  ChatFormat chat;
  std::vector<std::string> notes;  // Rows kept and cut.
  std::vector<std::string> warnings;
};

// Reads, splits and tokenises on `threads` threads, all joined on return. Every id is below `vocabulary`.
// Throws UserError, also when no training row is left.
Dataset load_dataset(const DataSettings& settings, const Tokenizer& tokenizer, int64_t vocabulary, int threads);

// The first `count` usable rows in file order, before any split, as `train`.
Dataset preview_dataset(const DataSettings& settings, const Tokenizer& tokenizer, int64_t vocabulary, int64_t count);

// The numbers of rows, for planning without a tokenizer. Rows that only a template or the cutoff would leave out
// are counted.
struct RowCounts {
  int64_t train = 0;
  int64_t evaluation = 0;
};
RowCounts count_rows(const DataSettings& settings);

}  // namespace shardfit
