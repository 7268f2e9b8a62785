#include "templates/chat_template_choice.h"

#include <fmt/core.h>

#include <map>

#include "base/error.h"
#include "base/text.h"
#include "base/text_decoder.h"

namespace shardfit {
namespace {

// A model is of a family if it shows all the signs that a rule gives. The first such rule counts.
struct FamilyRule {
  const char* llama_factory;  // Null: that dialect goes on to the next rule.
  const char* swift;
  const char* token;      // In its vocabulary, unless null.
  const char* type;       // The start of its model_type.
  const char* name = "";  // In its name, in lower case. ms-swift goes by names.
};

constexpr const char* kImStart = "<|im_start|>";
constexpr const char* kLlamaHeader = "<|start_header_id|>";

// For models that have no chat template. Those older than chat templates keep their format in their own code, and
// ms-swift gives a base model the template of its family.
constexpr FamilyRule kFamilies[] = {
    {"glm4", "chatglm4", "<sop>", "chatglm"},
    {"chatglm3", "chatglm4", "<|observation|>", "chatglm"},
    {"chatglm2", "chatglm2", nullptr, "chatglm"},
    {nullptr, "glm4_7", "<sop>", "glm4_moe", "glm-4.7"},
    {nullptr, "glm4_5", "<sop>", "glm4_moe"},
    {nullptr, "glm4", "<sop>", "glm4"},
    {nullptr, "chatglm4", "<sop>", "glm"},
    {nullptr, "qwen3_8", kImStart, "qwen3_5", "qwen3.8"},
    {nullptr, "qwen3_5", kImStart, "qwen3_5"},
    {"qwen3_vl_nothink", "qwen3_vl", kImStart, "qwen3_vl"},
    {"qwen2_vl", "qwen2_5_vl", kImStart, "qwen2_5_vl"},
    {"qwen2_vl", "qwen2_vl", kImStart, "qwen2_vl"},
    {nullptr, "qwen3", kImStart, "qwen3"},
    {nullptr, "qwen2_5", kImStart, "qwen2", "qwen2.5"},
    {nullptr, "qwen", kImStart, "qwen2"},
    {nullptr, "llama3_2", kLlamaHeader, "llama", "llama-3."},
    {nullptr, "llama3", kLlamaHeader, "llama"},
    {nullptr, "llama", "</s>", "llama", "llama-2"},
    {nullptr, "mistral_nemo", "</s>", "mistral", "nemo"},
    {nullptr, "mistral_2501", "[SYSTEM_PROMPT]", "mistral", "small"},
    {nullptr, "llama", "</s>", "mistral"},
    {nullptr, "llama", "</s>", "mixtral"},
    {nullptr, "mistral_2512", "</s>", "ministral3"},
    {nullptr, "mistral_nemo", "</s>", "ministral"},
    {nullptr, "gpt_oss", "<|channel|>", "gpt_oss"},
    {nullptr, "ernie", "<|begin_of_sentence|>", "ernie4_5"},
    {nullptr, "chatml", kImStart, "minicpm"},
    {nullptr, "gemma3_text", "<start_of_turn>", "gemma3"},
    {nullptr, "gemma", "<start_of_turn>", "gemma"},
    {nullptr, "phi3", "<|end|>", "phi3"},
};

std::optional<ChatTemplate> template_of_family(const DataRules& rules, const Tokenizer& tokenizer,
                                               const ModelFacts& model) {
  if (model.model_type == "qwen") {
    ChatTemplate chat = *find_template(rules, "qwen");
    chat.default_system = find_template(DataRules::kSwift, "qwen")->default_system;
    return chat;
  }
  const std::string name = lower(model.name);
  const std::string& type = contains(model.wrapper_type, "_vl") ? model.wrapper_type : model.model_type;
  for (const FamilyRule& rule : kFamilies) {
    const char* choice = rules.templates == TemplateNames::kSwift ? rule.swift : rule.llama_factory;
    if (choice != nullptr && type.starts_with(rule.type) && contains(name, rule.name) &&
        (rule.token == nullptr || usable_token(tokenizer, model, rule.token))) {
      return *find_template(rules, choice);
    }
  }
  return std::nullopt;
}

// A key about thoughts that the model's own template would not follow. Null if there is none.
const char* key_for_named_template(const DataSettings& settings, std::string_view jinja) {
  if (settings.preserve_thinking.has_value() && contains(jinja, "</think>")) return "preserve_thinking";
  if (!contains(jinja, "enable_thinking")) return nullptr;  // No answer gets an empty thought.
  if (!settings.adds_empty_thoughts) return "add_non_thinking_prefix";
  return settings.hides_empty_thoughts ? nullptr : "disable_ignore_empty_think";
}

std::optional<ChatTemplate> choose_unnamed(const DataSettings& settings, const Tokenizer& tokenizer,
                                           const ModelFacts& model, std::vector<std::string>& notes) {
  const DataRules& rules = settings.rules;
  const bool embedding = settings.traits().gives_vector;
  const auto noted = [&](ChatTemplate chat, const char* reason) {
    if (settings.use_chat_template) notes.push_back(fmt::format("Template: \"{}\", {}.", chat.name, reason));
    return chat;
  };
  if (!rules.texts_are_answers && settings.traits().rows == RowForm::kText) return *find_template(rules, "empty");

  // Its Jinja gives the same text, but a named template encodes its pieces apart.
  const std::optional<JinjaOrigin> origin = trained_template(tokenizer, model);
  if (origin && origin->rules == rules && !origin->custom) {
    ChatTemplate chat = *find_template(rules, origin->name);
    // A saved embedding model records only the template's name, which must then be enough.
    if (!embedding) chat.default_system = origin->default_system;
    chat.reads_system_file = false;
    return noted(std::move(chat), "which the model was last trained with");
  }
  if (has_prefix_mask(tokenizer, model)) return noted(*find_template(rules, "chatglm6b"), "the model's own");
  if (model.model_type == "qwen3" && contains(lower(model.name), "qwen3-embedding")) {
    if (const ChatTemplate* chat = find_template(rules, "qwen3_emb")) return noted(*chat, "by the model's name");
  }
  if (settings.use_chat_template && !tokenizer.chat_template().empty()) {
    if (const char* key = key_for_named_template(settings, tokenizer.chat_template())) {
      std::optional<ChatTemplate> family = template_of_family(rules, tokenizer, model);
      if (!family || family->thinking != Thinking::kHybrid || !contains(tokenizer.chat_template(), "enable_thinking")) {
        throw UserError(fmt::format(
            "`{}` acts on a named template, not on the model's own. Name a `template`, or remove that key.", key));
      }
      return noted(*std::move(family), fmt::format("that of the model's family, for `{}`", key).c_str());
    }
    notes.emplace_back("Template: the model's own.");
    return std::nullopt;
  }
  if (settings.use_chat_template && !tokenizer.chat_templates().empty() &&
      !tokenizer.chat_templates().contains("default")) {
    throw UserError(fmt::format(
        "{} has chat templates, such as {}, but no default one. Copy one to chat_template.jinja, or name a `template`.",
        model.name, in_quotes(tokenizer.chat_templates().begin()->first)));
  }
  std::optional<ChatTemplate> family = template_of_family(rules, tokenizer, model);
  if (!settings.use_chat_template && (embedding || !family)) return *find_template(DataRules::kSwift, "dummy");
  if (family) return noted(*std::move(family), "that of the model's family, as it has no chat template");
  return noted(*find_template(rules, "default"), "as the model has no chat template");
}

// Empty if the model has no such file, as a base model has none.
std::string read_system_file(const ModelFacts& model) {
  const Path file = model.folder / kSystemPromptFile;
  if (model.folder.empty() || !is_there(file)) return "";
  std::string text = read_decoded(file, mib(1));
  const std::string name = (Path(model.name) / "").parent_path().filename().string();
  const std::map<std::string, std::string> fields = {
      {"{name}", name}, {"{today}", iso_date()}, {"{yesterday}", iso_date(1)}, {"\r\n", "\n"}};
  for (const auto& [field, value] : fields) {
    for (std::size_t at = 0; (at = text.find(field, at)) != std::string::npos; at += value.size()) {
      text.replace(at, field.size(), value);
    }
  }
  return text;
}

// How a template that the job names differs from the model's own, as far as the two texts show.
std::vector<std::string> differences_from_own(const ChatTemplate& chat, const Tokenizer& tokenizer) {
  constexpr const char* kPhi4Separator = "<|im_sep|>";  // Its other markers are ChatML's.
  const std::string jinja = jinja_unescape(tokenizer.chat_template());
  if (jinja.empty() || chat.signature.empty()) return {};
  if (!contains(jinja, chat.signature)) {
    return {fmt::format("the model's own chat template does not use {}", trim(chat.signature))};
  }
  if (contains(jinja, kPhi4Separator) && chat.signature != kPhi4Separator) {
    return {"the model's own chat template lays out messages in another way"};
  }
  if (chat.thinking == Thinking::kHybrid && !contains(jinja, "enable_thinking") &&
      !contains(jinja, "assistant\n<think>")) {
    return {"it opens each answer with an empty thought, and the model's own chat template never asks for a thought"};
  }
  return {};
}

void warn_if_unsuited(const ChatTemplate& chat, const DataSettings& settings, const Tokenizer& tokenizer,
                      const ModelFacts& model, std::vector<std::string>& warnings) {
  std::vector<std::string> signs;
  if (!settings.template_name.empty()) signs = differences_from_own(chat, tokenizer);
  const bool lacks_prefix = has_prefix_mask(tokenizer, model) && chat.assembly != Assembly::kOnePrefix;
  if (lacks_prefix) signs.emplace_back("ChatGLM-6B expects [gMASK]<sop> between prompt and answer");
  std::vector<std::string> missing;
  for (const std::string& marker : chat.markers) {
    if (!usable_token(tokenizer, model, marker)) missing.push_back(marker);
  }
  if (!missing.empty()) {
    signs.push_back(fmt::format("the model has no token for {} and sees plain text there", join(missing)));
  }
  if (signs.empty()) return;

  const bool has_own = !tokenizer.chat_template().empty() || lacks_prefix;
  const char* adding = settings.rules.special_tokens_key;
  warnings.push_back(fmt::format(
      "The template \"{}\" is not this model's own, so training teaches it a new format: {}. {}", chat.name,
      join(signs, "; "),
      has_own ? "Leave `template` out to use the model's own." : fmt::format("To add tokens, use `{}`.", adding)));
}

}  // namespace

std::optional<ChatTemplate> choose_template(const DataSettings& settings, const Tokenizer& tokenizer,
                                            const ModelFacts& model, std::vector<std::string>& notes,
                                            std::vector<std::string>& warnings) {
  check_template_name(settings);
  std::optional<ChatTemplate> chat;
  if (!settings.template_name.empty()) {
    chat = *find_template(settings.rules, settings.template_name);
  } else if (settings.custom_template) {
    chat = make_custom_template(*settings.custom_template);
  } else {
    chat = choose_unnamed(settings, tokenizer, model, notes);
  }
  if (!chat) return chat;
  if (chat->reads_system_file) chat->default_system = read_system_file(model);
  if (settings.default_system) chat->default_system = *settings.default_system;
  if (!settings.use_chat_template || settings.traits().rows == RowForm::kText) return chat;
  warn_if_unsuited(*chat, settings, tokenizer, model, warnings);
  if (chat->name == "empty") {
    warnings.emplace_back(
        "The template \"empty\" puts no end token after an answer, so the model does not learn to stop. Unless the "
        "answers end with one, name another `template`, such as `default`.");
  }
  return chat;
}

std::optional<JinjaOrigin> trained_template(const Tokenizer& tokenizer, const ModelFacts& model) {
  std::optional<JinjaOrigin> origin = read_jinja_origin(tokenizer.chat_template());
  if (!origin) return origin;
  const ChatTemplate* known = find_template(origin->rules, origin->name);
  if (known == nullptr && !origin->custom) return std::nullopt;
  ChatTemplate chat = origin->custom ? make_custom_template(*origin->custom) : *known;
  chat.default_system = origin->default_system;
  const std::string eos = fit_template(chat, tokenizer, model).special_tokens.eos;
  for (const Task task : {Task::kChat, Task::kEmbedding}) {
    const DataSettings settings{.task = task,
                                .rules = origin->rules,
                                .custom_template = origin->custom,
                                .enable_thinking = origin->enable_thinking,
                                .mask_history = origin->mask_history};
    for (const std::optional<ImageWords>& images : {std::optional<ImageWords>(), image_words(tokenizer, model)}) {
      if (make_jinja(chat, settings, eos, images) == tokenizer.chat_template()) return origin;
    }
  }
  return std::nullopt;
}

}  // namespace shardfit
