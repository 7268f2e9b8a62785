// A conversation's history, and the prompt for its next answer.
#pragma once

#include <string>
#include <vector>

#include "arch/model_spec.h"
#include "templates/encoding.h"

namespace shardfit {

class Dialogue {
 public:
  struct Prompt {
    std::vector<int32_t> ids;
    int64_t forgotten = 0;  // The turns that had to go to make room.
    std::vector<RowImage> images;
  };

  // The tokenizer and the spec outlive the object. `asks_for_thoughts` switches on those of a model whose own
  // template has them off by default. Throws UserError.
  Dialogue(const DataSettings& settings, const Tokenizer& tokenizer, const ModelFacts& facts, const ModelSpec& spec,
           bool asks_for_thoughts = false);

  const RowEncoder& encoder() const { return encoder_; }

  // `json` lists functions as a row's "tools" does, or is empty. In a message, each line that starts with "/tool " then
  // begins the result of a call. Throws UserError, also if the template leaves them out.
  void offer_tools(std::string_view json);

  // Adds an image to the next message, which may say where with <image>. Throws UserError, also if it has more than
  // `most_patches`.
  const ImageRecord& attach(std::string_view written, int64_t most_patches);

  // Adds a turn. The prompt is shorter than `context`, and the oldest turns go if it would otherwise leave too little
  // of that for an answer of `answer_tokens`. Throws UserError for a message that cannot be asked; nothing has then
  // changed.
  Prompt ask(const std::string& message, int64_t context, int64_t answer_tokens);
  void answered(std::string text);  // The last ask().
  void clear() {
    turns_.clear();
    attached_.clear();
  }

 private:
  struct Exchange {
    std::string prompt;
    std::string answer;
    std::vector<RowImage> images;
  };

  bool is_result(std::string_view message) const;
  void add_message(std::string text, const std::vector<RowImage>& images, Conversation& conversation) const;
  Prompt encode(int64_t first_turn, const std::string& message) const;

  const Tokenizer& tokenizer_;
  const ModelSpec& spec_;
  std::string stand_in_;  // For the answer that is still to come.
  std::string template_arguments_;
  std::string tools_;  // As Conversation has them.
  RowEncoder encoder_;
  std::vector<Exchange> turns_;
  Path image_dir_;
  std::vector<RowImage> attached_;
};

}  // namespace shardfit
