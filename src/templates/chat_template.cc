#include "templates/chat_template.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "tokenizer/unicode.h"

namespace shardfit {
namespace {

constexpr std::string_view kMessage = "{x}";
constexpr const char* kCustomName = "custom";

// The stretches such as <|end|> of a text.
void collect_markers(std::string_view text, std::vector<std::string>& markers) {
  for (std::size_t open = 0; (open = text.find("<|", open)) != std::string_view::npos; ++open) {
    const std::size_t close = text.find("|>", open + 2);
    if (close == std::string_view::npos) return;
    std::string marker(text.substr(open, close + 2 - open));
    if (std::ranges::count(markers, marker) == 0) markers.push_back(std::move(marker));
  }
}

SpecialTokens choose_special_tokens(const ChatTemplate& chat, const Tokenizer& tokenizer, const ModelFacts& model) {
  const auto has = [&](const std::string& token) { return usable_token(tokenizer, model, token).has_value(); };
  SpecialTokens special = tokenizer.special_tokens();
  if (chat.replaces_eos && has(chat.stops.front())) special.eos = chat.stops.front();
  if (!has(special.eos)) special.eos = "<|endoftext|>";
  if (!has(special.eos)) {
    const auto stop = std::ranges::find_if(chat.stops, has);
    special.eos = stop == chat.stops.end() ? "" : *stop;
  }
  if (!has(special.pad)) special.pad = special.eos;
  return special;
}

Slots as_tokens(const std::vector<int32_t>& ids, const Tokenizer& tokenizer) {
  Slots slots;
  for (const int32_t id : ids) slots.emplace_back(tokenizer.token_of(id).value_or(""), Slot::Kind::kToken, id);
  return slots;
}

}  // namespace

std::string expand(std::string_view pattern, std::string_view message, int64_t round) {
  std::string text;
  text.reserve(pattern.size() + message.size());
  const auto take = [&pattern](std::string_view placeholder) {
    const bool found = pattern.starts_with(placeholder);
    if (found) pattern.remove_prefix(placeholder.size());
    return found;
  };
  for (std::size_t brace = 0; (brace = pattern.find('{')) != std::string_view::npos;) {
    text += pattern.substr(0, brace);
    pattern.remove_prefix(brace);
    if (take(kMessage)) {
      text += message;
    } else if (take("{round0}")) {
      text += std::to_string(round);
    } else if (take("{round1}")) {
      text += std::to_string(round + 1);
    } else if (take("{date}")) {
      text += today();
    } else if (take("{iso_date}")) {
      text += iso_date();
    } else if (take("{")) {
      text += '{';
    }
  }
  text += pattern;
  return text;
}

std::string_view strip_spaces(std::string_view text) {
  const auto is_space = [](char32_t code) { return unicode::is_space(code) || (code >= 0x1C && code <= 0x1F); };
  while (!text.empty() && is_space(unicode::first_character(text).code)) {
    text.remove_prefix(unicode::first_character(text).size);
  }
  while (!text.empty() && is_space(unicode::last_character(text).code)) {
    text.remove_suffix(unicode::last_character(text).size);
  }
  return text;
}

EarlierAnswers earlier_answers(const ChatTemplate& chat, const DataSettings& settings) {
  const bool like_the_last = chat.keeps_thoughts || !settings.mask_history;
  if (!settings.preserve_thinking.value_or(like_the_last)) return EarlierAnswers::kLoseThoughts;
  const bool by_turns = chat.assembly == Assembly::kTurns && !settings.traits().compares_answers();
  return like_the_last || by_turns ? EarlierAnswers::kLikeTheLast : EarlierAnswers::kAsWritten;
}

const ChatTemplate* find_template(const DataRules& rules, std::string_view name) {
  const std::vector<ChatTemplate>& table = known_templates(rules);
  const auto found = std::ranges::find(table, name, &ChatTemplate::name);
  return found == table.end() ? nullptr : &*found;
}

void check_template_name(const DataSettings& settings) {
  const std::string& name = settings.template_name;
  if (name.empty() || find_template(settings.rules, name) != nullptr) return;
  std::vector<std::string> names;
  for (const ChatTemplate& chat : known_templates(settings.rules)) names.push_back(chat.name);
  std::ranges::sort(names);
  throw UserError(
      fmt::format("The chat template {} is not known.{} Leave `template` out to use the model's own, describe it with "
                  "`template_user` (see docs/templates.md), or set it to one of: {}.",
                  in_quotes(name), did_you_mean(name, names), join(names)));
}

ChatTemplate make_custom_template(const CustomTemplate& custom) {
  const auto pattern = [](const char* part, const std::string& text) {
    if (text.empty()) return std::string(kMessage);
    if (text.find(kMessage) != std::string::npos) return text;
    throw UserError(fmt::format("`template_{}` is {}, which has no {}. Put that where the message goes.", part,
                                in_quotes(text), kMessage));
  };
  const std::string assistant = pattern("assistant", custom.assistant);
  ChatTemplate chat{.name = kCustomName,
                    .prefix = {custom.prefix},
                    .system = {pattern("system", custom.system)},
                    .user = {pattern("user", custom.user)},
                    .assistant = {assistant},
                    .between_results = "\n",
                    .replaces_eos = !custom.stop.empty()};
  if (custom.stop.empty()) {
    collect_markers(std::string_view(assistant).substr(assistant.find(kMessage)), chat.stops);
    if (chat.stops.size() > 1) chat.stops.resize(1);
  } else {
    chat.stops = chat.markers = {custom.stop};
  }
  for (const std::string* text : {&custom.prefix, &custom.system, &custom.user, &custom.assistant}) {
    collect_markers(*text, chat.markers);
  }
  return chat;
}

ChatTemplate without_chat(const ChatTemplate& chat) {
  ChatTemplate plain = *find_template(DataRules::kSwift, "dummy");
  plain.stops = chat.stops;
  if (!chat.suffix.empty()) std::erase(plain.stops, trim(chat.suffix.back().text));
  plain.answers_itself = chat.answers_itself;
  plain.trims_answers = chat.trims_answers;
  if (chat.assembly == Assembly::kJoined && chat.system_place == SystemPlace::kFirstPrompt) {
    plain.system_place = chat.system_place;
    plain.system = chat.system;
  }
  return plain;
}

std::optional<int32_t> usable_token(const Tokenizer& tokenizer, const ModelFacts& model, std::string_view token) {
  const std::optional<int32_t> id = token.empty() ? std::nullopt : tokenizer.id_of(token);
  return id && *id < model.vocabulary ? id : std::nullopt;
}

bool has_prefix_mask(const Tokenizer& tokenizer, const ModelFacts& model) {
  const std::vector<int32_t>& trailing = tokenizer.framing().trailing;
  return model.model_type.starts_with("chatglm") && !trailing.empty() && trailing.back() == tokenizer.id_of("<sop>");
}

ChatFormat fit_template(ChatTemplate& chat, const Tokenizer& tokenizer, const ModelFacts& model) {
  ChatFormat format;
  format.template_name = chat.name;
  format.special_tokens = choose_special_tokens(chat, tokenizer, model);
  const SpecialTokens& special = format.special_tokens;
  if (special.eos.empty()) {
    throw UserError(
        "The tokenizer names no end token that the model has, so rows cannot be ended. Set \"eos_token\" in the "
        "model's tokenizer_config.json.");
  }
  format.pad_id = usable_token(tokenizer, model, special.pad).value_or(0);
  std::vector<std::string> stops = {special.eos};
  stops.insert(stops.end(), chat.stops.begin(), chat.stops.end());
  for (const std::string& stop : stops) {
    const std::optional<int32_t> id = usable_token(tokenizer, model, stop);
    if (id && std::ranges::count(format.stop_ids, *id) == 0) format.stop_ids.push_back(*id);
  }

  if (chat.name == kCustomName) {  // An answer that nothing ends would teach the model never to stop.
    const std::string& stop = chat.stops.empty() ? special.eos : chat.stops.front();
    if (chat.assistant.front().text.find(stop) == std::string::npos)
      chat.assistant.emplace_back(stop, Slot::Kind::kToken);
  }
  if (chat.observation.empty()) chat.observation = chat.user;
  if (chat.call.empty()) chat.call = chat.assistant;
  for (Slots* slots : {&chat.prefix, &chat.system, &chat.user, &chat.observation, &chat.assistant, &chat.call,
                       &chat.separator, &chat.suffix}) {
    for (Slot& slot : *slots) {
      if (slot.kind == Slot::Kind::kText) continue;
      if (slot.kind != Slot::Kind::kToken) slot.text = slot.kind == Slot::Kind::kBos ? special.bos : special.eos;
      slot.id = usable_token(tokenizer, model, slot.text).value_or(-1);
      slot.kind = slot.id < 0 ? Slot::Kind::kText : Slot::Kind::kToken;
    }
  }
  if (chat.uses_framing) {
    const Slots leading = as_tokens(tokenizer.framing().leading, tokenizer);
    chat.prefix.insert(chat.prefix.begin(), leading.begin(), leading.end());
    // A closing <sop> would let every token of the row see the one it is to predict.
    if (!has_prefix_mask(tokenizer, model)) chat.closing = as_tokens(tokenizer.framing().trailing, tokenizer);
  }
  return format;
}

}  // namespace shardfit
