// One row of a data file as the token sequences that the job's task makes of it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "templates/encoding.h"

namespace shardfit {

enum class RowUse {
  kConversation,
  kText,        // LLaMA-Factory's pretraining without packing.
  kTextStream,  // With packing: a piece is a whole text, without labels, to be joined and cut into blocks.
  kExample,     // For embedding: the pieces are the anchor, the positive and the negatives.
  kLoneText,    // To embed.
  kPair,        // One piece, which forks into the chosen answer and the rejected one. The score is their margin.
  kScoredPair,  // The same, for a reward model.
  kRated        // The row, and if that is cut, the whole of it. The score is 1 if the answer is desirable, or else 0.
};
RowUse row_use(const DataSettings& settings);

struct ConvertedRow {
  std::vector<EncodedRow> pieces;
  float score = 1;
  std::string fault;                 // Why the row is left out, worded to follow "because".
  std::vector<std::string> remarks;  // On a row that is kept, worded to follow "in 3 rows".
  bool well_formed = false;          // If not, ms-swift leaves it out before its draws.
  // Equal for rows that teach the same, whatever their format and other fields. Unset for a row that cannot be read.
  std::optional<std::uint64_t> identity;
  bool is_tokens = false;  // The file has its ids, not its text.
  bool has_tools = false;
  bool has_images = false;
  std::vector<std::string> images_left_out;  // The files of a row that is left out, perhaps for their size.
};

// The identity of a row that a file gives as these tokens.
std::uint64_t identity_as_tokens(const EncodedRow& piece);

// Any number of threads may use it at once. What it refers to must outlive it.
struct RowConverter {
  RowUse use;
  const DataSettings& settings;
  const EmbeddingSettings& embedding;
  bool reads_images = false;  // Otherwise a row that has any is left out.

  // Without an encoder the row is only checked, and has no pieces. Throws the tokenizer's UserError, and one for an
  // image that cannot be read. `file` holds the row.
  ConvertedRow convert(const Json& given, const DataSource& source, const RowEncoder* encoder, const Path& file) const;
};

}  // namespace shardfit
