#include "tokenizer/pipeline.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "tokenizer/document.h"
#include "tokenizer/forms.h"

namespace shardfit {
namespace {

using enum TokenizerClass;

Pipeline read_form(const Path& folder, const TokenizerSettings& settings) {
  const std::vector<std::string> names = vocabulary_files(folder);
  if (names.empty()) {
    throw UserError(
        fmt::format("{}: there is no tokenizer.json, tokenizer.model, ice_text.model, qwen.tiktoken, or vocab.json "
                    "with merges.txt. Copy the model's tokenizer files into this folder.",
                    folder.string()));
  }
  const std::string& name = names.front();
  const Path path = folder / name;
  if (name == "tokenizer.json") return read_json_form(path, settings);
  if (name == "vocab.json") return read_merges_form(path, settings);
  std::string content = read_vocabulary_file(path);
  if (name == "qwen.tiktoken") return read_qwen_ranks(path, content);
  if (name == "ice_text.model") return read_ice_text(path, content, settings);
  if (looks_like_ranks(content)) return read_glm4_ranks(path, content, settings);
  return settings.kind == kChatGlm ? read_chatglm_pieces(path, content)
                                   : read_plain_pieces(path, std::move(content), settings);
}

std::map<std::string, std::string> default_roles(TokenizerClass kind) {
  const std::string end = "<|endoftext|>";
  switch (kind) {
    case kLlama:
      return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
    case kGemma:
      return {{"bos_token", "<bos>"},
              {"eos_token", "<eos>"},
              {"unk_token", "<unk>"},
              {"pad_token", "<pad>"},
              {"mask_token", "<mask>"}};
    case kGpt2:
      return {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}};
    case kQwen2:
    case kQwen35:
      return {{"eos_token", end}, {"unk_token", end}, {"pad_token", end}};
    default:
      return {};
  }
}

// As transformers does once it has the vocabulary: the listed tokens, then the special ones that are still missing.
void add_tokens_of(const TokenizerSettings& settings, Pipeline& pipeline) {
  const auto add_missing = [&pipeline](const AddedToken& token) {
    if (!pipeline.added_tokens.contains(token.content)) pipeline.add(token);
  };
  for (AddedToken token : settings.listed_tokens) {
    if (!pipeline.keeps_stated_ids) token.id = AddedToken::kNoId;
    if (settings.listed_in_config || !pipeline.added_tokens.contains(token.content)) pipeline.add(std::move(token));
  }
  pipeline.roles.merge(default_roles(settings.kind));
  std::erase_if(pipeline.roles, [&pipeline](const auto& role) { return !pipeline.id_of(role.second); });
  for (const char* key : kRoleKeys) {
    const auto stated = settings.roles.find(key);
    const AddedToken token =
        stated != settings.roles.end() ? stated->second : AddedToken{.content = pipeline.roles[key], .special = true};
    pipeline.roles[key] = token.content;
    add_missing(token);
  }
  for (const auto& [key, token] : settings.own_roles) {
    pipeline.roles[key] = token.content;
    add_missing(token);
  }
  std::erase_if(pipeline.roles, [](const auto& role) { return role.second.empty(); });
  for (const AddedToken& token : settings.other_special_tokens) add_missing(token);
}

// Where there is a tokenizer.json, its post-processor alone says what goes around a text. Otherwise the flags do,
// except in the classes that bring code of their own.
void frame(const TokenizerSettings& settings, bool form_frames, Pipeline& pipeline) {
  Framing& framing = pipeline.framing;
  const auto ids_if = [&pipeline](bool wanted, const char* role) {
    const std::optional<int32_t> id = wanted ? pipeline.id_of(pipeline.role(role)) : std::nullopt;
    return id ? std::vector{*id} : std::vector<int32_t>{};
  };
  if (settings.kind == kChatGlm) {
    // GLM-4, whose special tokens may come from the settings alone.
    const std::optional<int32_t> mask = pipeline.id_of("[gMASK]");
    const std::optional<int32_t> start = pipeline.id_of("<sop>");
    if (framing.leading.empty() && framing.trailing.empty() && mask && start) framing.leading = {*mask, *start};
    return;
  }
  if (!form_frames) {
    framing.leading = ids_if(settings.add_bos_token.value_or(false), "bos_token");
    framing.trailing = ids_if(settings.add_eos_token.value_or(false), "eos_token");
  }
  const std::vector<int32_t> bos = ids_if(true, "bos_token");
  framing.add_bos_token = !bos.empty() && (framing.leading == bos || settings.add_bos_token.value_or(false));
}

}  // namespace

void Pipeline::add(AddedToken token) {
  if (token.content.empty()) return;
  if (token.id == AddedToken::kNoId) token.id = id_of(token.content).value_or(next_id);
  next_id = std::max(next_id, token.id + 1);
  AddedToken& slot = added_tokens[token.content];
  slot = std::move(token);
}

std::optional<int32_t> Pipeline::id_of(std::string_view token) const {
  const auto added = added_tokens.find(token);
  return added != added_tokens.end() ? added->second.id : model->vocabulary().id_of(token);
}

std::string Pipeline::role(const std::string& key) const {
  const auto found = roles.find(key);
  return found == roles.end() ? "" : found->second;
}

std::vector<std::string> vocabulary_files(const Path& folder) {
  std::vector<std::string> names;
  for (const char* name : {"tokenizer.json", "qwen.tiktoken", "ice_text.model", "tokenizer.model"}) {
    if (is_there(folder / name)) names.emplace_back(name);
  }
  if (is_there(folder / "vocab.json") && is_there(folder / "merges.txt")) {
    names.insert(names.end(), {"vocab.json", "merges.txt"});
  }
  return names;
}

Pipeline read_pipeline(const Path& folder, const TokenizerSettings& settings) {
  Pipeline pipeline = read_form(folder, settings);
  add_tokens_of(settings, pipeline);
  frame(settings, is_there(folder / "tokenizer.json") || !pipeline.framing.trailing.empty(), pipeline);
  return pipeline;
}

}  // namespace shardfit
