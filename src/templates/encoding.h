// Text as ids and labels, by the template and the rules of a job.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "rows/conversation.h"
#include "templates/chat_format.h"
#include "templates/labels.h"
#include "templates/row_image.h"

namespace shardfit {

class ImageTokens;

struct EncodedRow {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;  // As many as ids; kNoLabel where nothing is learned. Empty for an embedding text.
  bool cut = false;
  std::vector<std::string> remarks;  // On the conversation, worded to follow "in 3 rows". Only its first row has any.
  std::vector<float> weights;        // Of each label in the loss. Empty: all are 1.
  Fork fork;
  std::vector<RowImage> images;  // In the order of their tokens.
};

// Any number of threads may use it at once. The tokenizer must outlive it. Where the model's own template is run, or
// images are measured, it has Python processes, so it must be gone before ranks are forked.
//
// The functions that encode throw BadRow, or the tokenizer's UserError. Whether the model has an embedding for each
// id is for the caller to check.
class RowEncoder {
 public:
  // Chooses the template. `cutoff` is the most tokens of a row, after all adjustments. Throws UserError.
  RowEncoder(const DataSettings& settings, const Tokenizer& tokenizer, const ModelFacts& model, int64_t cutoff);
  RowEncoder(RowEncoder&&) noexcept;
  ~RowEncoder();

  const ChatFormat& format() const;
  const std::vector<std::string>& notes() const;
  const std::vector<std::string>& warnings() const;
  const ImageTokens* images() const;  // Null unless the model and its tokenizer take images.

  // Differs whenever the same text could get other ids or labels from the same tokenizer files. A few KiB of text.
  // It holds today's date if the template prints that in every row; see also prints_date_for_tools().
  const std::string& fingerprint() const;
  bool prints_date_for_tools() const;  // Rows with tools, and only those, then differ from day to day.

  // One row, or several with Overlong::kSplit or a template that rewrites earlier turns. Each has at most `cutoff`
  // tokens and at least one target. Under ms-swift's rules this is also how a pretraining text is encoded: as a lone
  // assistant message.
  std::vector<EncodedRow> encode(Conversation conversation) const;

  // For preference training. The first gives a conversation whole, and the second applies the job's rule for long rows
  // to the answers to one prompt. The third makes one row of two.
  EncodedRow encode_whole(Conversation conversation) const;
  void limit_answers(std::span<EncodedRow> rows) const;
  EncodedRow join_pair(EncodedRow chosen, EncodedRow rejected) const;

  // Tokens that were made elsewhere, within the cutoff. As for encode().
  std::vector<EncodedRow> fit(EncodedRow row) const;

  // A pretraining text as rows of its own, by the rules of either dialect. As for encode().
  std::vector<EncodedRow> encode_text(std::string_view text) const;

  // LLaMA-Factory's packed pretraining. The first appends the ids of a text and its eos, uncut. The caller joins those
  // and cuts them into blocks, and the second makes a row of a block, which may have no target.
  void append_text(std::string_view text, std::vector<int32_t>& ids) const;
  EncodedRow label_block(std::vector<int32_t> ids) const;

  // One text of an embedding example: usually one turn with `ends_with_user`. Has 1 to `cutoff` tokens.
  EncodedRow encode_for_embedding(Conversation conversation) const;

  // The same, except that where the start of a long text is kept, so is what the template puts after the text: its
  // last token is the one that is pooled.
  EncodedRow encode_keeping_suffix(Conversation conversation) const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace shardfit
