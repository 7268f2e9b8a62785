// tokenizer.json. Its truncation and padding are left out: the job says where a row is cut.
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "tokenizer/bpe.h"
#include "tokenizer/document.h"
#include "tokenizer/forms.h"
#include "tokenizer/unicode.h"

namespace shardfit {
namespace {

using nlohmann::json;
using Behavior = SplitStep::Behavior;
using Prefix = SplitStep::Prefix;

constexpr std::size_t kMaxSteps = 64;
constexpr std::size_t kMaxInsertedBytes = 16;  // Bounds what one step can make of a text,
constexpr double kMaxGrowth = 64;              // and this what a sequence of them can.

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

  std::string short_text() const {
    std::string value = text();
    expect(value.size() <= kMaxInsertedBytes, fmt::format("at most {} bytes long", kMaxInsertedBytes));
    return value;
  }

  std::string character() const {
    std::string value = text();
    expect(!value.empty() && unicode::first_character(value).size == value.size(), "one character");
    return value;
  }

  int32_t number() const {
    expect(value_->is_number_unsigned() && *value_ < kTokenIdLimit,
           fmt::format("a whole number from 0 to {}", with_commas(kTokenIdLimit - 1)));
    return value_->get<int32_t>();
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
                    "BPE, such as Llama, Qwen2 or Gemma.",
                    place(), what));
  }

 private:
  const json* value_;
  const Path* file_;
  std::string name_;
};

// The stages of a normalizer, pre-tokenizer, post-processor or decoder, with each Sequence replaced by its `list`.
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

// `growth` is how many times longer the steps so far can make a text.
TextChange read_replace(const Node& stage, double& growth) {
  const std::string content = stage["content"].short_text();
  const Node literal = stage["pattern"]["String"];
  if (literal.present()) literal.expect(!literal.text().empty(), "at least one character");
  const double size = content.size();
  growth *= literal.present() ? std::max(1.0, size / literal.text().size()) : size + 1;  // A regex may match nothing.
  if (growth > kMaxGrowth)
    stage.unsupported(fmt::format("steps that can make a text over {} times as long", kMaxGrowth));
  if (literal.present()) return replacing(literal.text(), content);
  const Node regex = stage["pattern"]["Regex"];
  return replacing(Pattern(regex.text(), Pattern::Syntax::kRegex, regex.place()), content);
}

Normalizer read_normalizer(const Node& node) {
  Normalizer normalizer;
  double growth = 1;
  for (const Node& stage : stages_of(node, "normalizers")) {
    const std::string type = stage["type"].text();
    if (type == "NFC") {
      normalizer.emplace_back(unicode::to_nfc);
    } else if (type == "Prepend") {
      normalizer.push_back(prepending(stage["prepend"].short_text()));
    } else if (type == "Replace") {
      normalizer.push_back(read_replace(stage, growth));
    } else {
      stage.unsupported(in_quotes(type));
    }
  }
  return normalizer;
}

BpeOptions read_model_options(const Node& model) {
  if (const Node type = model["type"]; type.present() && type.text() != "BPE")
    model.unsupported(in_quotes(type.text()));
  if (!model["type"].present() && !model["merges"].present()) {  // Old files name no type.
    model.unsupported(model["vocab"].value().is_array() ? "Unigram" : "WordPiece or WordLevel");
  }
  model["vocab"].expect(model["vocab"].value().is_object(), "an object");
  model["merges"].expect(model["merges"].value().is_array(), "a list");
  if (model["dropout"].present() && model["dropout"].value() != 0) model.unsupported("dropout");
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (model[affix].present() && !model[affix].text().empty()) model.unsupported(affix);
  }
  BpeOptions options{.byte_fallback = model["byte_fallback"].flag(false),
                     .ignore_merges = model["ignore_merges"].flag(false),
                     .fuse_unknown = model["fuse_unk"].flag(false)};
  if (model["unk_token"].present()) options.unknown = model["unk_token"].text();
  return options;
}

SplitStep read_split(const Node& split, TokenizerClass kind) {
  static const std::map<std::string, Behavior> behaviors = {{"Isolated", Behavior::kIsolated},
                                                            {"Removed", Behavior::kRemoved},
                                                            {"MergedWithPrevious", Behavior::kMergedWithPrevious},
                                                            {"MergedWithNext", Behavior::kMergedWithNext},
                                                            {"Contiguous", Behavior::kContiguous}};
  const auto behavior = behaviors.find(split["behavior"].text());
  if (behavior == behaviors.end()) split["behavior"].unsupported(in_quotes(split["behavior"].text()));
  const bool literal = split["pattern"]["String"].present();
  const Node pattern = split["pattern"][literal ? "String" : "Regex"];
  std::string text = pattern.text();
  // Qwen2's class writes its own pattern into the file, which cuts words at their combining marks.
  if (kind == TokenizerClass::kQwen35 && text == kQwenPattern) text = kQwen35Pattern;
  return {.pattern = Pattern(text, literal ? Pattern::Syntax::kLiteral : Pattern::Syntax::kRegex, pattern.place()),
          .behavior = behavior->second,
          .invert = split["invert"].flag(false)};
}

Prefix read_metaspace_prefix(const Node& stage) {
  if (!stage["add_prefix_space"].flag(true)) return Prefix::kNever;  // The older spelling.
  const Node node = stage["prepend_scheme"];
  const std::string scheme = node.present() ? node.text() : "always";
  node.expect(scheme == "always" || scheme == "first" || scheme == "never", R"("always", "first" or "never")");
  return scheme == "always" ? Prefix::kAlways : scheme == "first" ? Prefix::kFirstPiece : Prefix::kNever;
}

// Sets `byte_level` to whether ByteLevel is among them.
std::vector<SplitStep> read_steps(const Node& pre_tokenizer, TokenizerClass kind, bool& byte_level) {
  std::vector<SplitStep> steps;
  byte_level = false;
  bool metaspace = false;
  for (const Node& stage : stages_of(pre_tokenizer, "pretokenizers")) {
    const std::string type = stage["type"].text();
    // It would see the spelling of the bytes instead of the text.
    if (byte_level) stage.unsupported(in_quotes(type) + " after ByteLevel");
    SplitStep& step = steps.emplace_back();
    if (type == "Split") {
      step = read_split(stage, kind);
    } else if (type == "Digits") {
      step.digits = true;
      step.behavior = stage["individual_digits"].flag(false) ? Behavior::kIsolated : Behavior::kContiguous;
    } else if (type == "ByteLevel") {
      byte_level = true;
      step.prefix = stage["add_prefix_space"].flag(true) ? Prefix::kAlways : Prefix::kNever;
      if (stage["use_regex"].flag(true)) step.pattern.emplace(kGpt2Pattern, Pattern::Syntax::kRegex, stage.place());
    } else if (type == "Metaspace") {
      if (std::exchange(metaspace, true)) stage.unsupported("a second Metaspace");  // Each could double the text.
      step.space = stage["replacement"].character();
      step.prefix = read_metaspace_prefix(stage);
      step.behavior = Behavior::kMergedWithNext;
      if (stage["split"].flag(true)) step.pattern.emplace(step.space, Pattern::Syntax::kLiteral, stage.place());
    } else {
      stage.unsupported(in_quotes(type));
    }
  }
  return steps;
}

Decoder read_decoder(const Node& node, bool byte_level) {
  if (!node.present()) return {byte_level ? decode_byte_level : join_with_spaces};
  Decoder decoder;
  double growth = 1;
  for (const Node& stage : stages_of(node, "decoders")) {
    const std::string type = stage["type"].text();
    if (type == "ByteLevel") {
      decoder.emplace_back(decode_byte_level);
    } else if (type == "ByteFallback") {
      decoder.emplace_back(decode_byte_fallback);
    } else if (type == "Fuse") {
      decoder.emplace_back(fuse);
    } else if (type == "Replace") {
      decoder.push_back(changing_each(read_replace(stage, growth)));
    } else if (type == "Strip") {
      decoder.push_back(stripping(stage["content"].character(), stage["start"].number(), stage["stop"].number()));
    } else if (type == "Metaspace") {
      decoder.push_back(
          restoring_spaces(stage["replacement"].character(), read_metaspace_prefix(stage) != Prefix::kNever));
    } else {
      stage.unsupported(in_quotes(type));
    }
  }
  return decoder;
}

Framing read_framing(const Node& post_processor) {
  Framing framing;
  for (const Node& stage : stages_of(post_processor, "processors")) {
    const std::string type = stage["type"].text();
    if (type == "ByteLevel") continue;  // It only moves offsets.
    if (type != "TemplateProcessing") stage.unsupported(in_quotes(type));
    std::vector<int32_t> leading;
    std::vector<int32_t>* side = &leading;
    for (const Node& item : stage["single"].items()) {
      if (item["Sequence"].present()) {
        side = &framing.trailing;
        continue;
      }
      const std::string name = item["SpecialToken"]["id"].text();
      for (const Node& id : stage["special_tokens"][name.c_str()]["ids"].items()) side->push_back(id.number());
    }
    framing.leading.insert(framing.leading.begin(), leading.begin(), leading.end());
  }
  return framing;
}

// `tokenizers` does not use the ids that the file states, so neither may we.
void read_added_tokens(const Node& list, Pipeline& pipeline) {
  if (!list.present()) return;
  for (const Node& item : list.items()) {
    const bool special = item["special"].flag(false);
    AddedToken token{.content = item["content"].text(),
                     .special = special,
                     .normalized = item["normalized"].flag(!special),
                     .lstrip = item["lstrip"].flag(false),
                     .rstrip = item["rstrip"].flag(false),
                     .single_word = item["single_word"].flag(false)};
    item["content"].expect(token.content.size() <= kMaxAddedTokenBytes,
                           fmt::format("at most {} bytes long", kMaxAddedTokenBytes));
    pipeline.add(std::move(token));
  }
}

}  // namespace

Pipeline read_json_form(const Path& path, const TokenizerSettings& settings) {
  VocabularyTables tables;
  const json document = read_tokenizer_document(path, tables);
  const Node root(document, path, "");

  Pipeline pipeline;
  BpeOptions options = read_model_options(root["model"]);
  pipeline.normalizer = read_normalizer(root["normalizer"]);
  pipeline.steps = read_steps(root["pre_tokenizer"], settings.kind, options.byte_level);
  pipeline.decoder = read_decoder(root["decoder"], options.byte_level);
  pipeline.framing = read_framing(root["post_processor"]);
  root["model"]["vocab"].expect(!tables.ids.empty(), "a table of at least one token");

  Vocabulary vocabulary(std::move(tables.tokens), std::move(tables.ids));
  const std::vector<Merge> merges = listed_merges(vocabulary, tables.merges, root["model"]["merges"].place());
  pipeline.next_id = vocabulary.count();
  pipeline.model = std::make_unique<Bpe>(std::move(vocabulary), merges, std::move(options), path.string());
  read_added_tokens(root["added_tokens"], pipeline);
  return pipeline;
}

}  // namespace shardfit
