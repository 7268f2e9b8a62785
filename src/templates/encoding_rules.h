// The ways in which a conversation becomes a row. For encoding.cc.
#pragma once

#include "templates/chat_template.h"
#include "templates/encoding.h"

namespace shardfit {

// LLaMA-Factory adds a named template's stop tokens to the tokenizer anew, after which they no longer swallow the white
// space that follows them, as Phi-3's do. This encodes as that tokenizer would.
class Unstripping {
 public:
  Unstripping() = default;  // Changes nothing.
  Unstripping(const Tokenizer& tokenizer, const ChatTemplate& chat);

  void encode(const Tokenizer& tokenizer, std::string_view text, std::vector<int32_t>& ids) const;

 private:
  std::vector<std::string> tokens_;
  std::string stand_in_;  // A special token that swallows nothing, so that what follows it is not the start of a text.
};

// A view.
struct EncodingRules {
  const ChatTemplate& chat;  // Fitted.
  const Tokenizer& tokenizer;
  const DataSettings& settings;
  const ChatFormat& format;
  const Unstripping& unstripping;
  bool learns_empty_thoughts;

  int32_t eos_id() const { return format.stop_ids.front(); }

  // Each slot is encoded apart.
  void append(const Slots& slots, std::string_view message, int64_t round, std::vector<int32_t>& ids) const {
    for (const Slot& slot : slots) {
      if (slot.kind == Slot::Kind::kToken) {
        ids.push_back(slot.id);
      } else if (!slot.text.empty()) {
        unstripping.encode(tokenizer, expand(slot.text, message, round), ids);
      }
    }
  }
};

// These two cut each turn as LLaMA-Factory does, so that the row has at most `room` tokens. All three throw BadRow.
EncodedRow encode_turns(const EncodingRules& rules, Conversation conversation, int64_t room);
EncodedRow encode_one_prefix(const EncodingRules& rules, Conversation conversation, int64_t room);

// Whole.
EncodedRow encode_joined(const EncodingRules& rules, Conversation conversation);

}  // namespace shardfit
