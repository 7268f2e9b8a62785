#include "generate/dialogue.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "generate/prompts.h"
#include "rows/image_source.h"
#include "rows/json_value.h"
#include "rows/row_images.h"
#include "rows/texts.h"
#include "rows/tool_calls.h"
#include "templates/image_tokens.h"
#include "tokenizer/normalizer.h"

namespace shardfit {
namespace {

constexpr std::string_view kResultMark = "/tool ";

DataSettings for_questions(DataSettings settings) {
  settings.as_questions = true;
  return settings;
}

}  // namespace

// A template closes the prompt with an empty thought unless the answer has one.
Dialogue::Dialogue(const DataSettings& settings, const Tokenizer& tokenizer, const ModelFacts& facts,
                   const ModelSpec& spec, bool asks_for_thoughts)
    : tokenizer_(tokenizer),
      spec_(spec),
      stand_in_(settings.enable_thinking ? "<think>x" : "x"),
      template_arguments_(asks_for_thoughts ? R"({"enable_thinking": true})" : ""),
      encoder_(for_questions(settings), tokenizer, facts, std::numeric_limits<int32_t>::max()),
      image_dir_(settings.images.dir) {}

void Dialogue::offer_tools(std::string_view json) {
  try {
    const Json tools = read_tools(json);
    tools_.clear();
    if (tools.empty()) return;
    const std::vector<int32_t> without = encode(0, "?").ids;
    tools_ = python_json(tools);
    if (encode(0, "?").ids != without) return;
    throw UserError(
        "tools: the chat template has no place for them, so the model would never see them. Name one that has, as "
        "with --template qwen, or use a model that was tuned for tools.");
  } catch (const BadRow& cause) {
    throw UserError(fmt::format("tools: {}. Give a JSON list of functions, as in OpenAI's API.", cause.what()));
  }
}

bool Dialogue::is_result(std::string_view message) const { return !tools_.empty() && message.starts_with(kResultMark); }

const ImageRecord& Dialogue::attach(std::string_view written, int64_t most_patches) {
  SHARDFIT_ASSERT(encoder_.images() != nullptr);
  written = trim(written);
  const bool is_quoted =
      written.size() > 2 && written.front() == written.back() && contains("'\"", written.substr(0, 1));
  if (is_quoted) written = written.substr(1, written.size() - 2);  // As a terminal pastes a file's name.
  const std::string name = is_quoted ? std::string(written) : replace_all(written, "\\ ", " ");  // Or so.
  RowImage image;
  try {
    image = encoder_.images()->measure({locate_image(name, std::array{Path(), image_dir_})}).front();
  } catch (const BadRow& cause) {
    throw UserError(fmt::format("the image cannot be used, because {}.", cause.what()));
  }
  if (image.record.place.grid.patches() > most_patches) {
    throw UserError(
        fmt::format("memory or the context has no room for an image of {}. Lower --image_max_pixels or --max_pixels.",
                    counted(image.record.tokens, "token")));
  }
  return attached_.emplace_back(std::move(image)).record;
}

void Dialogue::add_message(std::string text, const std::vector<RowImage>& images, Conversation& conversation) const {
  if (!images.empty() && is_result(text)) throw BadRow("an image goes with a message, not with a tool's result");
  if (!images.empty()) mark_images(text, std::ssize(images));
  for (const RowImage& image : images) conversation.images.push_back(image.source);
  std::string_view message = text;
  std::vector<Message>& messages = conversation.messages;
  if (!is_result(message)) return messages.push_back(user_message(std::string(message)));
  if (messages.empty()) throw UserError("a tool's result must follow an answer that calls it.");
  while (!message.empty()) {
    message.remove_prefix(kResultMark.size());
    const std::string_view result = message.substr(0, message.find("\n/tool "));
    messages.push_back({.role = kToolRole, .text = std::string(result)});
    message.remove_prefix(std::min(result.size() + 1, message.size()));
  }
}

// An answer stays the text that the model wrote, its calls included, so the cache of its keys and values still holds.
Dialogue::Prompt Dialogue::encode(int64_t first_turn, const std::string& message) const {
  Conversation conversation{.tools = tools_, .template_arguments = template_arguments_};
  EncodedRow row;
  try {
    for (const Exchange& turn : std::span(turns_).subspan(first_turn)) {
      add_message(turn.prompt, turn.images, conversation);
      conversation.messages.push_back(assistant_message(turn.answer));
    }
    add_message(message, attached_, conversation);
    conversation.messages.push_back(assistant_message(stand_in_));
    row = std::move(encoder_.encode(std::move(conversation)).front());
  } catch (const BadRow& cause) {
    throw UserError(fmt::format("the conversation cannot be put to the model, because {}.", cause.what()));
  }
  row.ids.resize(split_at_last_answer(row.ids, row.labels, spec_).prompt.size());
  if (row.ids.empty()) throw UserError("the message has no token.");
  if (const int32_t largest = std::ranges::max(row.ids); largest >= spec_.vocabulary) {
    throw UserError(fmt::format("the model has no embedding for the token {}. Leave it out.",
                                in_quotes(tokenizer_.token_of(largest).value_or(""))));
  }
  return {std::move(row.ids), first_turn, std::move(row.images)};
}

Dialogue::Prompt Dialogue::ask(const std::string& message, int64_t context, int64_t answer_tokens) {
  Prompt prompt = encode(0, message);
  if (std::ssize(prompt.ids) + std::clamp<int64_t>(context / 4, 1, answer_tokens) > context) {
    // All that stays has new positions and is computed anew, so room is made for several turns at once.
    for (int64_t first = 1; first <= std::ssize(turns_) && std::ssize(prompt.ids) > context / 2; ++first) {
      if (is_result(first < std::ssize(turns_) ? turns_[first].prompt : message)) continue;  // It needs its call.
      prompt = encode(first, message);
    }
  }
  if (std::ssize(prompt.ids) >= context) {
    throw UserError(fmt::format(
        "with the template the message has {}, and the context holds {} with the answer. Shorten it, or raise "
        "--max_length.",
        counted(std::ssize(prompt.ids), "token"), with_commas(context)));
  }
  turns_.erase(turns_.begin(), turns_.begin() + prompt.forgotten);
  turns_.push_back({.prompt = message, .images = std::exchange(attached_, {})});
  return prompt;
}

// A model may write an image's tokens, and they would then stand for no image.
void Dialogue::answered(std::string text) {
  if (const ImageTokens* images = encoder_.images()) {
    for (const std::string& word : {images->words().start, images->words().token, images->words().end}) {
      for (std::size_t at = 0; (at = text.find(word)) != std::string::npos;) text.erase(at, word.size());
    }
  }
  turns_.back().answer = std::move(text);
}

}  // namespace shardfit
