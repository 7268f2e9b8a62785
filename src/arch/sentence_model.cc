#include "arch/sentence_model.h"

#include <fmt/core.h>

#include <array>

#include "arch/family.h"
#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

// The keys by which a pooling was chosen before there was pooling_mode, without their common start.
constexpr std::array kOtherPoolings = {"cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens",
                                       "weightedmean_tokens"};

[[noreturn]] void refuse_vectors(const ConfigFile& file, std::string_view problem) {
  throw UserError(file.about(fmt::format(
      "{}, and shardfit computes only the last token's vector of the text as it is. Use sentence-transformers for this "
      "model, or delete modules.json in a copy of it to train it for the last token.",
      problem)));
}

std::optional<ConfigFile> config_if_there(const Path& path) {
  return is_there(path) ? std::optional<ConfigFile>(path) : std::nullopt;
}

void check_modules(const std::vector<ConfigFile>& modules, const Path& file) {
  constexpr std::array kOrder = {".Transformer", ".Pooling", ".Normalize"};
  for (std::size_t at = 0; at < modules.size(); ++at) {
    const std::string type = modules[at].text("type", "");
    if (at >= kOrder.size() || !type.starts_with("sentence_transformers.") || !type.ends_with(kOrder[at])) {
      refuse_vectors(modules[at], fmt::format("module {} is {}", at, in_quotes(type, 200)));
    }
  }
  if (modules.size() < 2) {
    throw UserError(file.string() + ": it lists no Pooling module, so the model gives no vector for a whole text.");
  }
  if (const std::string path = modules[0].text("path", ""); !path.empty() && path != ".") {
    modules[0].reject("path", "must be empty, since the model is read from this folder");
  }
}

void check_pooling(const ConfigFile& module, const Path& folder) {
  const std::string path = module.text("path", "");
  if (!stays_inside_folder(path)) module.reject("path", "must name a folder within the model's");
  const ConfigFile pooling(folder / path / "config.json");
  if (pooling.has("pooling_mode")) {
    const std::string modes = join(pooling.text_or_texts("pooling_mode"));
    if (modes != "lasttoken") refuse_vectors(pooling, "pooling_mode is " + in_quotes(modes));
    return;
  }
  for (const char* mode : kOtherPoolings) {
    const std::string key = fmt::format("pooling_mode_{}", mode);
    if (pooling.flag(key, false)) refuse_vectors(pooling, key + " is true");
  }
  if (!pooling.flag("pooling_mode_lasttoken", false)) refuse_vectors(pooling, "pooling_mode is the mean by default");
}

// The arguments of the Transformer module. Releases 5 and 6 spell some of them differently.
void read_transformer(const ConfigFile& config, SentenceModel& model) {
  if (config.flag("do_lower_case", false)) refuse_vectors(config, "do_lower_case is true");
  if (const std::string task = config.text("transformer_task", "feature-extraction"); task != "feature-extraction") {
    refuse_vectors(config, "transformer_task is " + in_quotes(task));
  }
  for (const char* key : {"config_args", "config_kwargs", "processing_kwargs", "query_expansion"}) {
    if (config.section(key)) refuse_vectors(config, fmt::format("{} is set", key));
  }
  for (const char* key : {"query_length", "document_length", "tokenizer_name_or_path"}) {
    if (config.has(key)) refuse_vectors(config, fmt::format("{} is set", key));
  }
  model.max_tokens = config.integer("max_seq_length", 1, kMaxPositions, 0);
  for (const char* group : {"tokenizer_args", "processor_kwargs"}) {
    const std::optional<ConfigFile> options = config.section(group);
    if (!options) continue;
    for (const std::string& key : options->keys()) {
      if (key == "model_max_length") {
        model.max_tokens = options->integer(key, 1, kMaxPositions, model.max_tokens);
      } else if (key != "padding_side" && key != "trust_remote_code") {
        refuse_vectors(config, in_quotes(options->full_name(key)) + " is set");
      }
    }
  }
  const std::optional<ConfigFile> modalities = config.section("modality_config");
  if (!modalities) return;
  const std::optional<ConfigFile> text = modalities->section("text");
  if (text && text->text("method_output_name", "") != "last_hidden_state") {
    refuse_vectors(config, text->full_name("method_output_name") + " is not last_hidden_state");
  }
  if (modalities->has("message")) {
    model.needs_template = config.about(
        "modality_config.message has sentence-transformers put each text in the model's chat template, which shardfit "
        "does not repeat. Name a template with --template, or remove that entry to have texts tokenised bare.");
  }
}

void read_tokenizer_limit(const ConfigFile& config, SentenceModel& model) {
  if (config.text("truncation_side", "right") != "right") refuse_vectors(config, "truncation_side is not right");
  if (model.max_tokens > 0 || !config.has("model_max_length")) return;
  // A tokenizer without a limit states 1e30, or a little more.
  const double limit = config.number("model_max_length");
  if (limit >= 1 && limit <= kMaxPositions) model.max_tokens = static_cast<int64_t>(limit);
}

}  // namespace

Prompts read_prompts(const ConfigFile& config) {
  Prompts prompts{.default_name = config.text("default_prompt_name", "")};
  if (const std::optional<ConfigFile> texts = config.section("prompts")) {
    for (const std::string& name : texts->keys()) prompts.by_name[name] = texts->text(name, "");
  }
  if (!prompts.default_name.empty() && !prompts.by_name.contains(prompts.default_name)) {
    config.reject("default_prompt_name", "names none of the prompts");
  }
  return prompts;
}

std::optional<SentenceModel> read_sentence_model(const Path& folder) {
  const Path list = folder / "modules.json";
  if (!is_there(list)) return std::nullopt;
  const std::vector<ConfigFile> modules = ConfigFile::read_list(list);
  check_modules(modules, list);
  check_pooling(modules[1], folder);
  SentenceModel model{.normalizes = modules.size() > 2};
  if (const auto config = config_if_there(folder / "sentence_bert_config.json")) read_transformer(*config, model);
  if (const auto config = config_if_there(folder / "tokenizer_config.json")) read_tokenizer_limit(*config, model);
  if (const auto config = config_if_there(folder / "config_sentence_transformers.json")) {
    if (const std::string type = config->text("model_type", "SentenceTransformer"); type != "SentenceTransformer") {
      refuse_vectors(*config, "model_type is " + in_quotes(type));
    }
    model.width = config->integer("truncate_dim", 1, kMaxHidden, 0);
  }
  return model;
}

}  // namespace shardfit
