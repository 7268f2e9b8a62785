#include "data/chat_template.h"

#include <fmt/core.h>

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/text.h"
#include "data/jinja.h"

namespace shardfit {
namespace {

std::vector<ChatTemplate> known_templates() {
  const auto chatml_frame = [](const std::string& role) { return Frame{"<|im_start|>" + role + "\n", "<|im_end|>\n"}; };
  const auto llama_frame = [](const std::string& role) {
    return Frame{"<|start_header_id|>" + role + "<|end_header_id|>\n\n", "<|eot_id|>"};
  };
  return {
      {.name = "chatml",
       .system = chatml_frame("system"),
       .user = chatml_frame("user"),
       .observation = chatml_frame("tool"),
       .answer_header = "<|im_start|>assistant\n",
       .answer_end = "<|im_end|>\n",
       .markers = {"<|im_end|>", "<|im_start|>"},
       .also_stops = {"<|im_start|>"}},
      {.name = "llama3",
       .starts_with_bos = true,
       .system = llama_frame("system"),
       .user = llama_frame("user"),
       .observation = llama_frame("ipython"),
       .answer_header = "<|start_header_id|>assistant<|end_header_id|>\n\n",
       .answer_end = "<|eot_id|>",
       .tool_style = ToolStyle::kLlama3,
       .markers = {"<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"},
       .also_stops = {"<|eom_id|>"}},
      {.name = "qwen",
       .system = chatml_frame("system"),
       .user = chatml_frame("user"),
       .observation = {"<|im_start|>user\n<tool_response>\n", "\n</tool_response><|im_end|>\n"},
       .answer_header = "<|im_start|>assistant\n",
       .answer_end = "<|im_end|>\n",
       .tool_style = ToolStyle::kQwen,
       .default_system = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
       .markers = {"<|im_end|>", "<|im_start|>"}},
      {.name = "smollm2",
       .system = chatml_frame("system"),
       .user = chatml_frame("user"),
       .observation = chatml_frame("user"),
       .answer_header = "<|im_start|>assistant\n",
       .answer_end = "<|im_end|>\n",
       .default_system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face.",
       .markers = {"<|im_end|>", "<|im_start|>"},
       .replaces_eos = false},
  };
}

// The id of `text`, if it is always encoded as that one token and the model has an embedding for it.
std::optional<int32_t> single_token(const Tokenizer& tokenizer, std::string_view text, int64_t vocabulary) {
  std::vector<int32_t> ids;
  tokenizer.encode(text, ids);
  if (ids.size() != 1 || ids.front() != tokenizer.id_of(text) || ids.front() >= vocabulary) return std::nullopt;
  return ids.front();
}

bool own_template_uses(const Tokenizer& tokenizer, const ChatTemplate& chat) {
  return tokenizer.chat_template().find(chat.markers.back()) != std::string::npos;
}

std::string suggest_templates(const Tokenizer& tokenizer, int64_t vocabulary) {
  std::vector<std::string> names;
  for (const ChatTemplate& chat : known_templates()) {
    if (single_token(tokenizer, chat.markers.front(), vocabulary) &&
        (tokenizer.chat_template().empty() || own_template_uses(tokenizer, chat))) {
      names.push_back(chat.name);
    }
  }
  if (names.empty()) return "None of the known templates has this model's markers; choose another model.";
  return fmt::format("Set `template` to one that has this model's markers: {}.", join(names));
}

std::string make_jinja(const ChatTemplate& chat, const std::string& bos) {
  const auto framed = [](const Frame& frame, const std::string& body) {
    return jinja_print(frame.before) + body + jinja_print(frame.after);
  };
  const std::string content = "{{ message.content or '' }}";
  std::string jinja = jinja_print(chat.starts_with_bos ? bos : "");
  jinja += "{% set has_system = messages[0].role == 'system' %}";
  jinja += "{% set system = (has_system and messages[0].content) or " + jinja_literal(chat.default_system) + " %}";
  jinja += "{% if system or (tools is defined and tools is not none) %}";
  jinja += framed(chat.system, "{{ system }}{% if tools %}" + describe_tools_jinja(chat.tool_style) + "{% endif %}");
  jinja += "{% endif %}{% for message in (messages[1:] if has_system else messages) %}";
  jinja += "{% if message.role == 'user' %}" + framed(chat.user, content);
  jinja += "{% elif message.role in ['tool', 'observation', 'ipython'] %}" + framed(chat.observation, content);
  jinja += "{% elif message.role == 'assistant' %}";
  jinja += framed({chat.answer_header, chat.answer_end},
                  content + "{% if message.tool_calls %}" + spell_calls_jinja(chat.tool_style) + "{% endif %}");
  jinja += "{% elif message.role == 'system' %}" + framed(chat.system, content);
  jinja += "{% else %}{{ raise_exception('Unknown role: ' ~ message.role) }}{% endif %}{% endfor %}";
  return jinja + "{% if add_generation_prompt %}" + jinja_print(chat.answer_header) + "{% endif %}";
}

}  // namespace

ChatTemplate find_template(const DataSettings& settings) {
  std::vector<std::string> names;
  for (ChatTemplate& chat : known_templates()) {
    if (chat.name == settings.template_name) {
      if (settings.default_system) chat.default_system = *settings.default_system;
      return std::move(chat);
    }
    names.push_back(chat.name);
  }
  if (settings.template_name.empty()) {
    throw UserError(fmt::format("The job names no chat template. Set `template` to one of: {}.", join(names)));
  }
  throw UserError(fmt::format("The chat template {} is not known. Set `template` to one of: {}.{}",
                              in_quotes(settings.template_name), join(names),
                              did_you_mean(settings.template_name, names)));
}

ChatFormat make_chat_format(const ChatTemplate& chat, const Tokenizer& tokenizer, int64_t vocabulary,
                            std::vector<std::string>& warnings) {
  const std::string& answer_end = chat.markers.front();
  const std::optional<int32_t> answer_end_id = single_token(tokenizer, answer_end, vocabulary);
  if (!answer_end_id) {
    throw UserError(
        fmt::format("The template \"{}\" is not this model's own: it ends each answer with the token {}, which the "
                    "model lacks, and tokens cannot be added. {}",
                    chat.name, answer_end, suggest_templates(tokenizer, vocabulary)));
  }
  for (const std::string& marker : chat.markers) {
    if (single_token(tokenizer, marker, vocabulary)) continue;
    warnings.push_back(fmt::format("The template \"{}\" uses {}, which this model has no token for and sees as text.",
                                   chat.name, marker));
  }
  if (!tokenizer.chat_template().empty() && !own_template_uses(tokenizer, chat)) {
    warnings.push_back(
        fmt::format("The model's own chat template does not use {}, so \"{}\" teaches it a new format. {}",
                    chat.markers.back(), chat.name, suggest_templates(tokenizer, vocabulary)));
  }

  ChatFormat format{.special_tokens = tokenizer.special_tokens()};
  SpecialTokens& special = format.special_tokens;
  const auto lacks = [&](const std::string& token) { return !single_token(tokenizer, token, vocabulary); };
  if (lacks(special.eos)) special.eos = "<|endoftext|>";
  if (chat.replaces_eos || lacks(special.eos)) special.eos = answer_end;
  if (lacks(special.pad)) special.pad = special.eos;
  format.pad_id = single_token(tokenizer, special.pad, vocabulary).value_or(*answer_end_id);

  std::vector<std::string> stops = {special.eos, answer_end};
  stops.insert(stops.end(), chat.also_stops.begin(), chat.also_stops.end());
  for (const std::string& stop : stops) {
    const std::optional<int32_t> id = single_token(tokenizer, stop, vocabulary);
    if (id && std::ranges::count(format.stop_ids, *id) == 0) format.stop_ids.push_back(*id);
  }
  format.jinja = make_jinja(chat, special.bos);
  return format;
}

}  // namespace shardfit
