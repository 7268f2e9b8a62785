// The Jinja chat template of a saved model.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "templates/chat_template.h"
#include "templates/image_tokens.h"

namespace shardfit {

// Renders a conversation as its training row reads. `chat` is fitted.
// With `images`, a message's content may also be a list of parts, as a processor gives it.
std::string make_jinja(const ChatTemplate& chat, const DataSettings& settings, const std::string& eos,
                       const std::optional<ImageWords>& images = {});

// What a template from make_jinja() was made from.
struct JinjaOrigin {
  DataRules rules;
  std::string name;
  std::string default_system;
  std::optional<CustomTemplate> custom;
  bool enable_thinking = true;  // These two are recorded only where they change the text.
  bool mask_history = false;
};
std::optional<JinjaOrigin> read_jinja_origin(std::string_view jinja);

// A model that keeps its own template has this key in tokenizer_config.json instead, with the "system" and the
// "enable_thinking" that it was trained with.
constexpr const char* kPromptRecordKey = "shardfit_prompt";

// A string literal whose value is exactly `text`.
std::string jinja_literal(std::string_view text);

// `text` with the escapes of string literals undone.
std::string jinja_unescape(std::string_view text);

// A tag that prints `text`, whatever is in it.
std::string jinja_print(std::string_view text);

// Prints what expand() gives, with the Jinja `message` for {x} and the variable `state.round` as the round.
std::string jinja_pattern(std::string_view pattern, std::string_view message);

}  // namespace shardfit
