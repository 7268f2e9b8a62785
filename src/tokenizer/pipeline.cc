#include "tokenizer/pipeline.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "tokenizer/document.h"

namespace shardfit {
namespace {

using nlohmann::json;
using Behavior = SplitStep::Behavior;

constexpr std::size_t kMaxSteps = 64;
constexpr std::size_t kMaxAddedTokenBytes = 1024;  // Bounds the work of matching at one position.

// What ByteLevel splits with, unless use_regex is off.
constexpr std::string_view kByteLevelPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// A view of a value that knows its place in the file. A missing member reads as null.
class Node {
 public:
  Node(const json& value, const Path& file, std::string name) : value_(&value), file_(&file), name_(std::move(name)) {}

  const json& value() const { return *value_; }
  bool present() const { return !value_->is_null(); }
  std::string place() const { return fmt::format("{}: {}", file_->string(), name_.empty() ? "the file" : name_); }

  Node operator[](const char* key) const {
    static const json missing;
    expect(value_->is_object(), "an object");
    const auto found = value_->find(key);
    return {found == value_->end() ? missing : *found, *file_, name_.empty() ? key : name_ + "." + key};
  }

  std::vector<Node> items() const {
    expect(value_->is_array(), "a list");
    std::vector<Node> nodes;
    nodes.reserve(value_->size());
    for (const json& item : *value_) nodes.emplace_back(item, *file_, fmt::format("{}[{}]", name_, nodes.size()));
    return nodes;
  }

  std::string text() const {
    expect(value_->is_string(), "a string");
    return value_->get<std::string>();
  }

  bool flag(bool otherwise) const {
    if (!present()) return otherwise;
    expect(value_->is_boolean(), "true or false");
    return value_->get<bool>();
  }

  void expect(bool holds, std::string_view what) const {
    if (!holds) throw UserError(fmt::format("{} must be {}. Restore the model's own file.", place(), what));
  }

  [[noreturn]] void unsupported(std::string_view what) const {
    throw UserError(
        fmt::format("{} asks for {}, which is not supported. Choose a model whose tokenizer is a plain "
                    "byte-level BPE, such as Llama 3, Qwen2 or SmolLM2.",
                    place(), what));
  }

 private:
  const json* value_;
  const Path* file_;
  std::string name_;
};

// The stages of a normalizer, pre-tokenizer or decoder, with each Sequence replaced by its `list`.
std::vector<Node> stages_of(const Node& node, const char* list) {
  if (!node.present()) return {};
  if (node["type"].text() != "Sequence") return {node};
  std::vector<Node> stages;
  for (const Node& item : node[list].items()) {
    for (Node& stage : stages_of(item, list)) stages.push_back(std::move(stage));
    node.expect(stages.size() <= kMaxSteps, fmt::format("a sequence of at most {} steps", kMaxSteps));
  }
  return stages;
}

// Whether there is any stage. All must be of `type`.
bool has_only(const std::vector<Node>& stages, std::string_view type) {
  for (const Node& stage : stages) {
    if (stage["type"].text() != type) stage.unsupported(in_quotes(stage["type"].text()));
  }
  return !stages.empty();
}

BpeOptions read_model_options(const Node& model) {
  if (const Node type = model["type"]; type.present() && type.text() != "BPE")
    model.unsupported(in_quotes(type.text()));
  if (!model["type"].present() && !model["merges"].present()) {  // Old files name no type.
    model.unsupported(model["vocab"].value().is_array() ? "Unigram" : "WordPiece or WordLevel");
  }
  model["vocab"].expect(model["vocab"].value().is_object(), "an object");
  model["merges"].expect(model["merges"].value().is_array(), "a list");
  if (model["byte_fallback"].flag(false)) model.unsupported("byte_fallback");
  if (model["dropout"].present() && model["dropout"].value() != 0) model.unsupported("dropout");
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (model[affix].present() && !model[affix].text().empty()) model.unsupported(affix);
  }
  BpeOptions options{.ignore_merges = model["ignore_merges"].flag(false),
                     .fuse_unknown = model["fuse_unk"].flag(false)};
  if (model["unk_token"].present()) options.unknown = model["unk_token"].text();
  return options;
}

SplitStep read_split(const Node& split) {
  static const std::map<std::string, Behavior> behaviors = {{"Isolated", Behavior::kIsolated},
                                                            {"Removed", Behavior::kRemoved},
                                                            {"MergedWithPrevious", Behavior::kMergedWithPrevious},
                                                            {"MergedWithNext", Behavior::kMergedWithNext},
                                                            {"Contiguous", Behavior::kContiguous}};
  const auto behavior = behaviors.find(split["behavior"].text());
  if (behavior == behaviors.end()) split["behavior"].unsupported(in_quotes(split["behavior"].text()));
  const bool literal = split["pattern"]["String"].present();
  const Node pattern = split["pattern"][literal ? "String" : "Regex"];
  return {.pattern =
              Pattern(pattern.text(), literal ? Pattern::Syntax::kLiteral : Pattern::Syntax::kRegex, pattern.place()),
          .behavior = behavior->second,
          .invert = split["invert"].flag(false)};
}

std::vector<SplitStep> read_steps(const Node& pre_tokenizer) {
  std::vector<SplitStep> steps;
  bool byte_level = false;
  for (const Node& stage : stages_of(pre_tokenizer, "pretokenizers")) {
    const std::string type = stage["type"].text();
    // It would see the spelling of the bytes instead of the text.
    if (byte_level) stage.unsupported(in_quotes(type) + " after ByteLevel");
    SplitStep& step = steps.emplace_back();
    if (type == "Split") {
      step = read_split(stage);
    } else if (type == "Digits") {
      step.digits = true;
      step.behavior = stage["individual_digits"].flag(false) ? Behavior::kIsolated : Behavior::kContiguous;
    } else if (type == "ByteLevel") {
      byte_level = true;
      step.add_prefix_space = stage["add_prefix_space"].flag(true);
      if (stage["use_regex"].flag(true))
        step.pattern.emplace(kByteLevelPattern, Pattern::Syntax::kRegex, stage.place());
    } else {
      stage.unsupported(in_quotes(type));
    }
  }
  if (!byte_level) pre_tokenizer.unsupported("BPE without a ByteLevel step");
  return steps;
}

// `tokenizers` does not use the ids that the file states, so neither may we: a token has its id in the vocabulary, or
// else the next after the vocabulary's count and the added tokens before it.
std::vector<AddedToken> read_added_tokens(const Node& list, const Vocabulary& vocabulary) {
  if (!list.present()) return {};
  std::vector<AddedToken> tokens;
  std::map<std::string, std::size_t> indices;
  int32_t next_id = vocabulary.count();
  for (const Node& item : list.items()) {
    AddedToken token{.content = item["content"].text(),
                     .normalized = item["normalized"].flag(!item["special"].flag(false)),
                     .lstrip = item["lstrip"].flag(false),
                     .rstrip = item["rstrip"].flag(false),
                     .single_word = item["single_word"].flag(false)};
    item["content"].expect(token.content.size() <= kMaxAddedTokenBytes,
                           fmt::format("at most {} bytes long", kMaxAddedTokenBytes));
    if (token.content.empty()) continue;
    const auto [index, is_new] = indices.emplace(token.content, tokens.size());
    if (is_new) tokens.push_back({.id = vocabulary.id_of(token.content).value_or(next_id)});
    token.id = tokens[index->second].id;
    next_id = std::max(next_id, token.id + 1);
    tokens[index->second] = std::move(token);
  }
  return tokens;
}

}  // namespace

Pipeline read_pipeline(const Path& path) {
  TokenTables tables;
  const json document = read_tokenizer_document(path, tables);
  const Node root(document, path, "");

  const BpeOptions options = read_model_options(root["model"]);
  const bool nfc = has_only(stages_of(root["normalizer"], "normalizers"), "NFC");
  std::vector<SplitStep> steps = read_steps(root["pre_tokenizer"]);
  has_only(stages_of(root["decoder"], "decoders"), "ByteLevel");
  root["model"]["vocab"].expect(!tables.ids.empty(), "a table of at least one token");

  Vocabulary vocabulary(std::move(tables.tokens), std::move(tables.ids));
  std::vector<AddedToken> added_tokens = read_added_tokens(root["added_tokens"], vocabulary);
  return {std::move(added_tokens), nfc, std::move(steps),
          Bpe(std::move(vocabulary), tables.merges, options, path.string())};
}

}  // namespace shardfit
