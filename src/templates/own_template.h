// A model's own Jinja chat template, run in the companion (python/shardfit/_companion/templates.py).
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rows/conversation.h"
#include "templates/chat_format.h"

namespace shardfit {

// The most that one of its processes may take beside a model, with conversations of an ordinary size.
constexpr Bytes kTemplateProcessMemory = mib(32);

// Any number of threads may use it at once. It has a process for each, up to a few, and ends them all with its own
// life.
//
// Every function throws UserError for a template that is broken, hostile or endless. Those that take a conversation
// throw BadRow for one that the template cannot render.
class OwnTemplate {
 public:
  // The text of a row, cut so that every second piece is learned. The first is not, and may be empty.
  using Pieces = std::vector<std::string>;

  struct Rendering {
    std::vector<Pieces> rows;  // Several if the template rewrites earlier turns. The whole conversation is last.
    bool cut = false;          // Answers were passed over.
    std::vector<std::string> remarks;  // Worded to follow "in 3 rows".
  };

  // `special` has the eos and the padding that the saved model will have.
  OwnTemplate(const DataSettings& settings, const Tokenizer& tokenizer, const ModelFacts& model,
              const SpecialTokens& special);
  ~OwnTemplate();

  const std::vector<std::string>& stops() const { return stops_; }  // The tokens that end answers and calls.
  const std::string& fingerprint() const { return fingerprint_; }   // Of the template and all that it is given.

  // Learns the answers whose `loss` is true, of which there is at least one; with train_on_prompt, all but those whose
  // `loss` is false. May pass over answers that follow more than `longest_prompt` characters.
  Rendering rows(const Conversation& conversation, std::optional<int64_t> longest_prompt) const;

  // One row: the prompt for the last of those answers, exactly as a model in use is asked, and that answer.
  Rendering question(const Conversation& conversation) const;

  // With the opening of an answer, if the last message is not one.
  std::string text(const Conversation& conversation) const;

 private:
  class Processes;
  enum class Request { kRows, kQuestion, kText };

  Json ask(Request request, const Conversation& conversation, std::optional<int64_t> longest_prompt = {}) const;

  bool learns_prompts_;
  std::unique_ptr<Processes> processes_;
  std::vector<std::string> stops_;
  std::string fingerprint_;
};

}  // namespace shardfit
