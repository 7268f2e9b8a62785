// A job's rows as the model sees them.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "config/job.h"
#include "dataset/examples.h"
#include "dataset/row_tally.h"
#include "templates/chat_format.h"
#include "templates/labels.h"
#include "tokenizer/tokenizer.h"

namespace shardfit {

struct RowPlace;
struct StoredImage;
struct TokenFile;

// A view of rows in a memory-mapped file, which it keeps alive.
// A text to embed has one target, its last position, and labels that mean nothing. A reward model's pair has two.
class TokenRows {
 public:
  TokenRows() = default;
  TokenRows(std::shared_ptr<const TokenFile> file, const RowPlace* places, int64_t count);  // `places` lie in `file`.

  int64_t count() const { return std::ssize(sizes_); }
  std::span<const int32_t> ids(int64_t row) const;
  std::span<const int32_t> labels(int64_t row) const;
  std::span<const float> weights(int64_t row) const;     // Of the labels. Empty: all are 1.
  std::vector<float> target_weights(int64_t row) const;  // One for each target.
  Fork fork(int64_t row) const;
  std::span<const StoredImage> stored_images(int64_t row) const;  // In the order of their tokens.
  std::vector<PlacedImage> images(int64_t row) const;
  std::vector<std::uint64_t> image_digests(int64_t row) const;  // Of their bytes.
  int64_t largest_image() const;                                // Of all rows, in patches.
  const std::vector<RowSize>& sizes() const { return sizes_; }
  std::string origin(int64_t row) const;  // "data/file.json:12"
  Bytes memory() const;                   // What this object holds on the heap: a RowSize for each row.

 private:
  const RowPlace& place(int64_t row) const;

  std::shared_ptr<const TokenFile> file_;
  const RowPlace* places_ = nullptr;
  std::vector<RowSize> sizes_;
};

struct Dataset {
  TokenRows train;  // In the order that the step schedule indexes. Every row has at least one target.
  TokenRows evaluation;
  Examples train_examples;
  Examples evaluation_examples;
  ChatFormat chat;
  RowTally tally;
  std::vector<std::string> notes;  // Rows kept and cut.
  std::vector<std::string> warnings;

  // Of one rank's ImageLoader. All are 0 without images.
  int decoders = 0;
  Bytes decoded_ahead;
  Bytes decoding;  // All that it holds at most, its processes included.
};

// Maps the job's rows from the token cache, after reading, splitting and tokenising them on `threads` threads, all
// joined on return, if they are not there yet. Throws UserError, also when too many rows are lost.
Dataset load_dataset(const DataSettings& settings, const EmbeddingSettings& embedding, const Tokenizer& tokenizer,
                     const ModelFacts& model, int threads);

// As `evaluation`, the rows that a run would evaluate on. The training rows are read only if those are held out of
// them.
Dataset load_evaluation(DataSettings settings, const EmbeddingSettings& embedding, const Tokenizer& tokenizer,
                        const ModelFacts& model, int threads);

// The first `count` usable rows in file order, before any sampling, split or packing, as `train`. For embeddings,
// `count` examples.
Dataset preview_dataset(const DataSettings& settings, const EmbeddingSettings& embedding, const Tokenizer& tokenizer,
                        const ModelFacts& model, int64_t count);

// Every text of a file in order, as `train`, to be embedded: plain lines, or rows with a text, query or messages field.
// None is dropped or merged; overlong ones are cut, with a warning. Throws UserError for a row that has no text.
Dataset load_texts(const Path& file, const DataSettings& settings, const Tokenizer& tokenizer, const ModelFacts& model,
                   int threads);

// The numbers of rows, for planning without a tokenizer. Rows that only a template or the cutoff would leave out
// are counted.
struct RowCounts {
  int64_t train = 0;
  int64_t evaluation = 0;
  bool has_images = false;
};
RowCounts count_rows(const DataSettings& settings, const ModelFacts& model = {});

}  // namespace shardfit
