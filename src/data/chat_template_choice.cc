#include "data/chat_template_choice.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"
#include "data/jinja.h"

namespace shardfit {
namespace {

// A model has a template if it shows all the signs that a rule gives. The first such rule counts.
struct Rule {
  const char* llama_factory;  // Null: that dialect goes on to the next rule.
  const char* swift;
  std::array<const char*, 2> jinja{};  // In the model's own chat template.
  const char* token = nullptr;         // In its vocabulary.
  const char* type = "";               // The start of its model_type.
  const char* name = "";               // In its name, in lower case. ms-swift goes by names.
};

constexpr const char* kImStart = "<|im_start|>";
constexpr const char* kLlamaHeader = "<|start_header_id|>";

constexpr Rule kByChatTemplate[] = {
    {"deepseekr1", "deepseek_r1", {"<｜Assistant｜>", "</think>"}},
    {"deepseek3", "deepseek_v2_5", {"<｜Assistant｜>"}},
    {"llama3", "llama3_2", {kLlamaHeader, "Cutting Knowledge Date"}},
    {"llama3", "llama3", {kLlamaHeader}},
    {"gemma3", "gemma3_text", {"<start_of_turn>"}, nullptr, "gemma3"},
    {"gemma", "gemma", {"<start_of_turn>"}},
    {"phi4", "phi4", {"<|im_sep|>"}},
    {"qwen3", "qwen3", {kImStart, "enable_thinking"}},
    {"qwen3", "qwen3_thinking", {kImStart, "assistant\n<think>"}},
    {"qwen3_nothink", "qwen3_nothinking", {kImStart}, nullptr, "qwen3"},
    {nullptr, "qwen2_5_math", {kImStart, "\\boxed{}"}},
    {"qwen", "qwen2_5", {kImStart, "<tool_call>"}},
    {nullptr, "qwen2_5", {kImStart}, nullptr, "qwen2", "qwen2.5"},
    {"qwen", "qwen", {kImStart}, nullptr, "qwen"},
    {"smollm2", nullptr, {kImStart, "SmolLM"}},
    {"chatml", "chatml", {kImStart}},
    {"phi", "phi3", {"<|end|>", "<|assistant|>\n"}},
    {"phi4_mini", "phi3", {"<|end|>", "<|assistant|>"}},
    {nullptr, "glm4", {"[gMASK]<sop>", "<|assistant|>"}, nullptr, "glm4"},
    {"glm4", "chatglm4", {"[gMASK]<sop>", "<|assistant|>"}},
    {"chatglm3", "chatglm4", {"[gMASK]sop", "<|assistant|>"}},
    {"llama2", "llama", {"[INST]", "<<SYS>>"}},
    {nullptr, "mistral_nemo", {"[INST]"}, nullptr, "mistral", "nemo"},
    {"mistral", "llama", {"[INST] "}},
    {"ministral", "mistral_nemo", {"[INST]", "[/INST]"}},
};

// For models that have no chat template. Those older than chat templates keep their format in their own code, and
// ms-swift gives a base model the template of its family.
constexpr Rule kByFamily[] = {
    {"glm4", "chatglm4", {}, "<sop>", "chatglm"},
    {"chatglm3", "chatglm4", {}, "<|observation|>", "chatglm"},
    {"chatglm2", "chatglm2", {}, nullptr, "chatglm"},
    {nullptr, "glm4", {}, "<sop>", "glm4"},
    {nullptr, "chatglm4", {}, "<sop>", "glm"},
    {nullptr, "qwen3", {}, kImStart, "qwen3"},
    {nullptr, "qwen2_5", {}, kImStart, "qwen2", "qwen2.5"},
    {nullptr, "qwen", {}, kImStart, "qwen2"},
    {nullptr, "llama3_2", {}, kLlamaHeader, "llama", "llama-3."},
    {nullptr, "llama3", {}, kLlamaHeader, "llama"},
    {nullptr, "llama", {}, "</s>", "llama", "llama-2"},
    {nullptr, "mistral_nemo", {}, "</s>", "mistral", "nemo"},
    {nullptr, "llama", {}, "</s>", "mistral"},
    {nullptr, "gemma3_text", {}, "<start_of_turn>", "gemma3"},
    {nullptr, "gemma", {}, "<start_of_turn>", "gemma"},
    {nullptr, "phi3", {}, "<|end|>", "phi3"},
};

// The system text that a ChatML template spells out for rows without one; empty if it has none.
std::string own_default_system(std::string_view jinja) {
  constexpr std::string_view kOpen = "<|im_start|>system\n";
  for (std::size_t at = 0; (at = jinja.find(kOpen, at)) != std::string_view::npos;) {
    at += kOpen.size();
    const std::size_t end = jinja.find("<|im_end|>", at);
    if (end == std::string_view::npos) break;
    const std::string_view text = jinja.substr(at, end - at);
    const auto is_code = [text](const char* sign) { return contains(text, sign); };
    const bool ends_literal = text.starts_with('\'') || text.starts_with('"');
    if (!ends_literal && std::ranges::none_of(std::array{"{{", "{%", "}}"}, is_code)) return std::string(text);
    at = end;
  }
  return "";
}

struct Recognition {
  ChatTemplate chat;
  const char* evidence;
};

std::optional<Recognition> recognise(const DataSettings& settings, const Tokenizer& tokenizer,
                                     const ModelFacts& model) {
  const bool swift = settings.rules == DataRules::kSwift;
  const bool embedding = settings.task == Task::kEmbedding;
  const std::string jinja = jinja_unescape(tokenizer.chat_template());
  const std::string name = lower(model.name);
  const auto named = [&](std::string_view known) { return *find_template(settings.rules, known); };
  const auto first_match = [&](std::span<const Rule> rules) -> const char* {
    for (const Rule& rule : rules) {
      const char* choice = swift ? rule.swift : rule.llama_factory;
      if (choice != nullptr && model.model_type.starts_with(rule.type) && contains(name, rule.name) &&
          (rule.token == nullptr || usable_token(tokenizer, model, rule.token)) &&
          std::ranges::all_of(rule.jinja, [&](const char* sign) { return sign == nullptr || contains(jinja, sign); })) {
        return choice;
      }
    }
    return nullptr;
  };

  // A saved embedding model records only the template's name, which must then be enough.
  const std::optional<JinjaOrigin> origin = read_jinja_origin(tokenizer.chat_template());
  if (origin && origin->rules == settings.rules) {
    if (find_template(settings.rules, origin->name) == nullptr) return std::nullopt;
    Recognition found{named(origin->name), "the one it was last trained with"};
    if (!embedding) found.chat.default_system = origin->default_system;
    return found;
  }
  if (has_prefix_mask(tokenizer, model)) return Recognition{named("chatglm6b"), "by its type and special tokens"};
  if (swift && model.model_type == "qwen3" && contains(name, "qwen3-embedding")) {
    return Recognition{named("qwen3_emb"), "by its name"};
  }
  if (!jinja.empty()) {
    const char* choice = first_match(kByChatTemplate);
    if (choice == nullptr) return std::nullopt;
    Recognition found{named(choice), "by its chat template"};
    // For the Qwens ms-swift has its own text, which a job that names no template has been getting.
    if (found.chat.signature == kImStart && !embedding && (!swift || found.chat.name == "chatml")) {
      found.chat.default_system = origin ? origin->default_system : own_default_system(jinja);
    }
    return found;
  }
  if (model.model_type == "qwen") {
    Recognition found{named("qwen"), "by its type"};
    found.chat.default_system = find_template(DataRules::kSwift, "qwen")->default_system;
    return found;
  }
  const char* choice = first_match(kByFamily);
  if (choice == nullptr) return std::nullopt;
  return Recognition{named(choice), "by its type and special tokens"};
}

ChatTemplate choose_unnamed(const DataSettings& settings, const Tokenizer& tokenizer, const ModelFacts& model,
                            std::vector<std::string>& notes) {
  const bool swift = settings.rules == DataRules::kSwift;
  std::optional<Recognition> own = recognise(settings, tokenizer, model);
  if (!swift && settings.task == Task::kPretrain) return *find_template(settings.rules, "empty");
  if (!settings.use_chat_template) return own ? own->chat : *find_template(DataRules::kSwift, "dummy");
  if (own) {
    notes.push_back(fmt::format("Template: \"{}\", the model's own ({}).", own->chat.name, own->evidence));
    return std::move(own->chat);
  }
  if (!tokenizer.chat_template().empty()) {
    throw UserError(
        "The job names no `template`, and the model's own chat template is not one that shardfit knows. Name one, or "
        "describe the model's in the job file, with {x} for each message (see docs/templates.md):\n"
        "  template_system: \"<|system|>{x}<|end|>\"\n"
        "  template_user: \"<|user|>{x}<|end|><|assistant|>\"\n"
        "  template_assistant: \"{x}<|end|>\"\n"
        "  template_stop: \"<|end|>\"");
  }
  notes.emplace_back(swift ? "Template: \"default\", as the model has no chat template."
                           : "Template: \"empty\", as the model has no chat template. It joins prompt and answer with "
                             "no end token; `template: default` teaches the model to stop.");
  return *find_template(settings.rules, swift ? "default" : "empty");
}

void warn_if_unsuited(const ChatTemplate& chat, const DataSettings& settings, const Tokenizer& tokenizer,
                      const ModelFacts& model, bool chosen_by_job, std::vector<std::string>& warnings) {
  std::vector<std::string> missing;
  for (const std::string& marker : chat.markers) {
    if (!usable_token(tokenizer, model, marker)) missing.push_back(marker);
  }
  const std::optional<Recognition> own = chosen_by_job ? recognise(settings, tokenizer, model) : std::nullopt;
  const std::string& jinja = tokenizer.chat_template();
  const bool differs = chosen_by_job && !chat.signature.empty() && !jinja.empty() &&
                       (!contains(jinja, chat.signature) ||
                        (own && own->chat.signature == "<|im_sep|>" && own->chat.signature != chat.signature));
  const bool lacks_prefix = has_prefix_mask(tokenizer, model) && chat.assembly != Assembly::kOnePrefix;

  std::vector<std::string> signs;
  if (differs) {
    signs.push_back(contains(jinja, chat.signature)
                        ? "the model's own chat template lays out messages in another way"
                        : fmt::format("the model's own chat template does not use {}", trim(chat.signature)));
  }
  if (lacks_prefix) signs.emplace_back("ChatGLM-6B expects [gMASK]<sop> between prompt and answer");
  if (!missing.empty()) {
    signs.push_back(fmt::format("the model has no token for {} and sees plain text there", join(missing)));
  }
  if (signs.empty()) return;

  std::string remedy = "Leave `template` out to use the model's own.";
  if (own && own->chat.name != chat.name) {
    remedy = fmt::format("Its own is \"{}\".", own->chat.name);
  } else if (!missing.empty()) {
    remedy = fmt::format("To add tokens, use `{}`.",
                         settings.rules == DataRules::kSwift ? "--new_special_tokens" : "add_special_tokens");
  }
  warnings.push_back(
      fmt::format("The template \"{}\" is not this model's own, so training teaches it a new format: {}. {}", chat.name,
                  join(signs, "; "), remedy));
}

}  // namespace

ChatTemplate choose_template(const DataSettings& settings, const Tokenizer& tokenizer, const ModelFacts& model,
                             std::vector<std::string>& notes, std::vector<std::string>& warnings) {
  check_template_name(settings);
  const bool named = !settings.template_name.empty();
  ChatTemplate chat = named                      ? *find_template(settings.rules, settings.template_name)
                      : settings.custom_template ? make_custom_template(*settings.custom_template)
                                                 : choose_unnamed(settings, tokenizer, model, notes);
  if (settings.default_system) chat.default_system = *settings.default_system;
  if (settings.use_chat_template && settings.task != Task::kPretrain) {
    warn_if_unsuited(chat, settings, tokenizer, model, named || settings.custom_template, warnings);
  }
  return chat;
}

}  // namespace shardfit
