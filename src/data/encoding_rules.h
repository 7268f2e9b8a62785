// The ways in which a conversation becomes a row. For encoding.cc.
#pragma once

#include "data/chat_template.h"
#include "data/encoding.h"

namespace shardfit {

// A view.
struct EncodingRules {
  const ChatTemplate& chat;  // Fitted.
  const Tokenizer& tokenizer;
  const DataSettings& settings;
  const ChatFormat& format;
  bool learns_empty_thoughts;

  int32_t eos_id() const { return format.stop_ids.front(); }

  // Each slot is encoded apart.
  void append(const Slots& slots, std::string_view message, int64_t round, std::vector<int32_t>& ids) const {
    for (const Slot& slot : slots) {
      if (slot.kind == Slot::Kind::kToken) {
        ids.push_back(slot.id);
      } else if (!slot.text.empty()) {
        tokenizer.encode(expand(slot.text, message, round), ids);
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
