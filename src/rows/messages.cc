#include "rows/messages.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "rows/json_value.h"
#include "rows/row_fields.h"
#include "rows/tool_calls.h"

namespace shardfit {
namespace {

using namespace std::string_view_literals;

constexpr const char* kCallRole = "tool_call";  // While reading only.

constexpr std::array kRoleKeys = {"role"sv, "from"sv};
constexpr std::array kTextKeys = {"value"sv, "content"sv};
constexpr std::array kReasoningKeys = {"reasoning_content"sv, "reasoning"sv, "thinking"sv, "thought"sv};
constexpr std::array kCallKeys = {"tool_calls"sv, "function_call"sv};
constexpr std::array kCallIdKeys = {"tool_call_id"sv, "tool_use_id"sv};
constexpr std::array kNameKeys = {"name"sv};

// How the trainers in use mark an answer. Zero or false means that it is not learned; of the last, one or true does.
constexpr std::array kWeightKeys = {"loss"sv,           "weight"sv, "loss_scale"sv, "loss_weight"sv, "loss_mask"sv,
                                    "step_loss_mask"sv, "label"sv,  "train"sv,      "training"sv,    "trainable"sv};
constexpr std::array kMaskKeys = {"masked"sv};

constexpr std::array kUserRoles = {"user"sv, "human"sv};
constexpr std::array kAssistantRoles = {"assistant"sv, "gpt"sv, "bot"sv, "model"sv};
constexpr std::array kCallRoles = {"tool_call"sv, "function_call"sv};
constexpr std::array kResultRoles = {
    "tool"sv, "tool_response"sv, "function_response"sv, "observation"sv, "observations"sv, "function"sv, "ipython"sv};

bool is_among(std::string_view written, Names names) {
  return std::ranges::any_of(names, [&](std::string_view name) { return same_name(written, name); });
}

std::string usual_role(const std::string& written) {
  std::string name = lower(trim(written));
  std::ranges::replace(name, '-', '_');
  if (is_among(name, kUserRoles)) return kUserRole;
  if (is_among(name, kAssistantRoles)) return kAssistantRole;
  if (is_among(name, kCallRoles)) return kCallRole;
  if (is_among(name, kResultRoles)) return kToolRole;
  return name == kSystemRole || name == "developer" ? name : written;
}

std::string tagged_role(const std::string& written, const Tags& tags) {
  if (!written.empty()) {
    if (written == tags.user) return kUserRole;
    if (written == tags.assistant) return kAssistantRole;
    if (written == tags.system) return kSystemRole;
    if (written == tags.observation) return kToolRole;
    if (written == tags.function) return kCallRole;
  }
  throw BadRow(fmt::format(R"(a message has the role {}, which "tags" does not name)", in_quotes(written, 30)));
}

std::optional<bool> loss_of(const Json& item) {
  std::optional<bool> loss;
  for (const std::string_view key : kWeightKeys) {
    const Json& mark = field(item, key);
    if (is_blank(mark)) continue;
    const std::optional<double> weight = number_of(mark);
    if (weight == 0) return false;
    if (weight == 1) {
      if (key == "loss") loss = true;                    // This alone overrules the job, as in ms-swift.
    } else if (key != "label" && key != "loss_scale") {  // The first may be a class.
      throw BadRow(fmt::format(R"(an answer's {} is not 0 or 1, and only "loss_scale" weighs tokens)", in_quotes(key)));
    }
  }
  if (!is_blank(field(item, "train_detail"))) throw BadRow(R"(a message's "train_detail" marks only a part of it)");
  return number_of(first_field(item, kMaskKeys)) == 1 ? false : loss;
}

std::optional<float> weight_of(const Json& item) {
  const Json& mark = field(item, "loss_scale");
  if (is_blank(mark)) return std::nullopt;
  const auto weight = static_cast<float>(number_of(mark).value_or(-1));
  if (weight < 0 || !std::isfinite(weight)) throw BadRow(R"(an answer's "loss_scale" is not a number of 0 or more)");
  if (weight == 0) return std::nullopt;  // The answer is not learned, which every template can follow.
  return weight;
}

// A thought that the text repeats is there once, and an empty one in the text gives way.
void add_reasoning(const std::string& reasoning, Message& answer) {
  constexpr std::string_view kOpen = "<think>";
  constexpr std::string_view kClose = "</think>";
  if (trim(reasoning).empty() || reasoning == answer.reasoning) return;
  std::string& text = answer.text;
  if (const std::size_t close = text.find(kClose); text.starts_with(kOpen) && close != std::string::npos) {
    const std::string_view inside = trim(std::string_view(text).substr(kOpen.size(), close - kOpen.size()));
    if (inside == trim(reasoning)) return;
    if (inside.empty()) text.erase(0, text.find_first_not_of('\n', close + kClose.size()));
  }
  append_apart(answer.reasoning, reasoning);
}

bool is_list_of_parts(const Json& content) {
  const auto is_part = [](const Json& part) {
    return (is_text_part(part) && member(part, "text").is_string()) || is_media_part(part);
  };
  return content.is_array() && !content.empty() && std::all_of(content.begin(), content.end(), is_part);
}

// A result may be data.
std::string result_text(const Json& content) {
  if (content.is_null()) return "";
  return content.is_structured() && !is_list_of_parts(content) ? python_json(content) : as_text(content, "content");
}

class MessageReader {
 public:
  MessageReader(const Json& list, const Json& tools, const Tags* tags) : calls_(tools, list), tags_(tags) {}

  void read(const Json& item) {
    if (tags_ == nullptr && first_field(item, kRoleKeys).is_null() && !first_field(item, kUserRoles).is_null()) {
      return read_whole_turn(item);
    }
    refuse_media(item);
    Message message{.role = tags_ == nullptr ? usual_role(as_text(first_field(item, kRoleKeys), "role"))
                                             : tagged_role(required_text(item, tags_->role), *tags_),
                    .name = optional_text(item, "name"),
                    .call_id = optional_text(item, first_name(item, kCallIdKeys)),
                    .extra = other_fields(item)};
    const Json& content = tags_ == nullptr ? first_field(item, kTextKeys) : field(item, tags_->content);
    if (message.role == kCallRole || message.is_answer()) return read_answer(item, content, std::move(message));
    if (!is_blank(first_field(item, kCallKeys))) throw BadRow("a message that is not the assistant's has a tool call");
    const std::size_t before = messages_.size();
    if (message.role == kToolRole) {
      message.text = result_text(content);
    } else if (!content.is_null() || !message.is_system()) {
      read_content(content, message);
    }
    const bool only_results = messages_.size() > before && message.text.empty();
    if (!only_results) messages_.push_back(std::move(message));
  }

  std::vector<Message> take() { return std::move(messages_); }

 private:
  std::string_view content_key() const { return tags_ == nullptr ? "content"sv : tags_->content; }

  // XTuner's, which may have the system text in the first.
  void read_whole_turn(const Json& item) {
    if (std::string system = optional_text(item, "system"); !system.empty()) {
      messages_.push_back(system_message(std::move(system)));
    }
    messages_.push_back(user_message(as_text(first_field(item, kUserRoles), "user")));
    messages_.push_back(answer_of(item, as_text(first_field(item, kAssistantRoles), "assistant")));
    messages_.back().loss = loss_of(item);
    messages_.back().weight = weight_of(item);
  }

  // Results among the parts become messages of their own, ahead of `message`.
  void read_content(const Json& content, Message& message) {
    if (!content.is_array()) {
      message.text = as_text(content, content_key());
      return;
    }
    for (const Json& part : content) {
      const Json& type = member(part, "type");
      if (message.is_answer() && loss_of(part) == false) throw BadRow("only a part of a message is marked");
      if (type == "tool_result" && !message.is_answer()) {
        messages_.push_back({.role = kToolRole,
                             .text = result_text(member(part, "content")),
                             .call_id = optional_text(part, first_name(part, kCallIdKeys))});
      } else if (type == "tool_use" && message.is_answer()) {
        calls_.add_calls(part, message);
      } else if ((type == "thinking" || type == "reasoning") && message.is_answer()) {
        const std::string_view key = first_name(part, kReasoningKeys);
        add_reasoning(optional_text(part, key.empty() ? "text" : key), message);
      } else {
        message.text += part_text(part, content_key());
      }
    }
  }

  void read_answer(const Json& item, const Json& content, Message answer) {
    const bool is_call = answer.role == kCallRole;
    answer.role = kAssistantRole;
    answer.loss = loss_of(item);
    answer.weight = weight_of(item);
    const Json& calls = first_field(item, kCallKeys);
    if (!is_call || !is_blank(calls)) {
      if (!content.is_null()) read_content(content, answer);
      if (answer.text.empty()) answer.text = optional_text(item, "refusal");
    } else if (content.is_structured()) {
      calls_.add_calls(content, answer);
    } else {
      calls_.add_calls_in_text(as_text(content, content_key()), answer);
    }
    if (!calls.is_string()) {
      if (!is_blank(calls)) calls_.add_calls(calls, answer);
    } else if (!trim(calls.get_ref<const std::string&>()).empty()) {
      Message spelled;
      calls_.add_calls_in_text(calls.get_ref<const std::string&>(), spelled);
      std::ranges::move(spelled.calls, std::back_inserter(answer.calls));
    }
    for (const std::string_view key : kReasoningKeys) {
      if (!field(item, key).is_boolean()) add_reasoning(optional_text(item, key), answer);
    }
    if (content.is_null() && answer.text.empty() && answer.reasoning.empty() && answer.calls.empty()) {
      throw BadRow(fmt::format("{} is missing or null", in_quotes(content_key())));
    }
    if (is_call && continues_answer(answer)) {
      std::ranges::move(answer.calls, std::back_inserter(messages_.back().calls));
    } else {
      messages_.push_back(std::move(answer));
    }
  }

  // In ms-swift, the mark of the first call stands for those that follow it.
  bool continues_answer(const Message& call) const {
    if (messages_.empty() || !messages_.back().is_answer() || !call.text.empty() || !call.reasoning.empty())
      return false;
    const Message& last = messages_.back();
    return (last.loss == call.loss && last.weight == call.weight) ||
           (!last.calls.empty() && !call.loss && !call.weight);
  }

  std::string other_fields(const Json& item) const {
    JsonMembers others;
    for (const auto& [key, value] : item.get_ref<const Json::object_t&>()) {
      const auto has_key = [&key = key](Names names) { return is_among(key, names); };
      const std::initializer_list<Names> read = {kRoleKeys, kTextKeys,   kReasoningKeys, kCallKeys,
                                                 kNameKeys, kCallIdKeys, kWeightKeys,    kMaskKeys};
      if (value.is_null() || std::ranges::any_of(read, has_key)) continue;
      if (tags_ == nullptr || (key != tags_->role && key != tags_->content)) others.emplace_back(key, value);
    }
    return others.empty() ? "" : python_json(object_of(std::move(others)));
  }

  CallReader calls_;
  const Tags* tags_;
  std::vector<Message> messages_;
};

}  // namespace

std::vector<Message> read_messages(const Json& list, const Json& tools, const Tags* tags) {
  MessageReader reader(list, tools, tags);
  for (const Json& item : list) reader.read(item);
  return reader.take();
}

void add_messages(std::vector<Message> read, std::vector<Message>& messages) {
  if (std::ranges::all_of(read, &Message::is_system)) throw BadRow("the conversation is empty");
  if (read.front().is_system()) messages.clear();
  std::ranges::move(read, std::back_inserter(messages));
}

void apply_rating(const Json& row, std::vector<Message>& messages) {
  const Json& label = field(row, "label");
  if (label.is_string() ? !same_name(label.get_ref<const std::string&>(), "false") : label != false) return;
  for (Message& message : messages) {
    if (message.is_answer()) message.loss = false;
  }
}

Message answer_of(const Json& row, std::string text) {
  Message answer = assistant_message(std::move(text));
  add_reasoning(optional_text(row, kReasoningKeys.front()), answer);
  return answer;
}

}  // namespace shardfit
