#include "tokenizer/document.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"

namespace shardfit {
namespace {

using nlohmann::json;

constexpr Bytes kMaxFileSize = mib(128);
constexpr int64_t kMaxTreeValues = int64_t{1} << 21;

// Receives nlohmann's parse events.
class Reader {
 public:
  Reader(std::string_view text, std::string source, json& root, VocabularyTables& tables, bool vocab_only)
      : text_(text), source_(std::move(source)), root_(root), tables_(tables), vocab_only_(vocab_only) {}

  bool null() { return scalar(nullptr); }
  bool boolean(bool value) { return scalar(value); }
  bool number_integer(int64_t value) { return scalar(value); }
  bool number_float(double value, const std::string& /*text*/) { return scalar(value); }
  bool binary(const json::binary_t& /*value*/) { return scalar(nullptr); }  // JSON text has none.

  bool number_unsigned(uint64_t value) {
    if (place_ != Place::kVocab || value >= kTokenIdLimit) return scalar(value);
    if (std::ssize(tables_.ids) == kTokenIdLimit) too_many("tokens", kTokenIdLimit);
    tables_.tokens.push_back(key_);
    tables_.ids.push_back(static_cast<int32_t>(value));
    return true;
  }

  bool string(const std::string& value) {
    if (place_ == Place::kPair) {
      if (tables_.merges.size() == 2 * merge_count_ + 2) misplaced();
      tables_.merges.push_back(value);
    } else if (place_ != Place::kMerges) {
      scalar(value);
    } else if (!value.starts_with("#version")) {  // The header of a merges.txt.
      const std::size_t space = value.find(' ');
      if (space == std::string::npos || space != value.rfind(' ')) misplaced();
      tables_.merges.push_back(std::string_view(value).substr(0, space));
      tables_.merges.push_back(std::string_view(value).substr(space + 1));
      end_merge();
    }
    return true;
  }

  bool key(const std::string& name) {
    key_ = name;
    if (open_.size() == 1) in_model_ = name == "model";
    return true;
  }

  bool start_object(std::size_t /*size*/) {
    return open(json::object(), vocab_only_ ? open_.empty() : at_model_key("vocab"), Place::kVocab);
  }
  bool end_object() { return close(); }

  bool start_array(std::size_t /*size*/) {
    if (place_ != Place::kMerges) return open(json::array(), at_model_key("merges"), Place::kMerges);
    place_ = Place::kPair;
    return true;
  }

  bool end_array() {
    if (place_ != Place::kPair) return close();
    end_merge();
    place_ = Place::kMerges;
    return true;
  }

  bool parse_error(std::size_t byte, const std::string& /*token*/, const json::exception& error) {
    throw_json_error(text_, source_, byte, error.what());
  }

 private:
  enum class Place { kTree, kVocab, kMerges, kPair };

  bool at_model_key(std::string_view name) const {
    return in_model_ && open_.size() == 2 && open_.back()->is_object() && key_ == name;
  }

  json& add(json value) {
    if (place_ != Place::kTree) misplaced();
    if (++tree_values_ > kMaxTreeValues) too_many("values outside model.vocab and model.merges", kMaxTreeValues);
    if (open_.empty()) return root_ = std::move(value);
    json& parent = *open_.back();
    return parent.is_array() ? parent.emplace_back(std::move(value)) : parent[key_] = std::move(value);
  }

  bool scalar(json value) {
    add(std::move(value));
    return true;
  }

  bool open(json container, bool is_table, Place table) {
    if (std::ssize(open_) == kMaxJsonDepth) too_many("levels of nesting", kMaxJsonDepth);
    open_.push_back(&add(std::move(container)));
    if (is_table) place_ = table;
    return true;
  }

  bool close() {
    open_.pop_back();
    place_ = Place::kTree;
    return true;
  }

  void end_merge() {
    if (tables_.merges.size() != 2 * merge_count_ + 2) misplaced();
    if (++merge_count_ > kTokenIdLimit) too_many("merges", kTokenIdLimit);
  }

  [[noreturn]] void misplaced() const {
    const std::string problem =
        place_ == Place::kVocab
            ? fmt::format("the id of {} in the vocabulary must be a whole number from 0 to {}", in_quotes(key_),
                          with_commas(kTokenIdLimit - 1))
            : fmt::format(R"(model.merges[{}] must be two tokens, "a b" or ["a", "b"])", merge_count_);
    throw UserError(fmt::format("{}: {}. Restore the model's own file.", source_, problem));
  }

  [[noreturn]] void too_many(std::string_view what, int64_t limit) const {
    throw UserError(fmt::format("{}: there are more than {} {}. Check that this is the right file.", source_,
                                with_commas(limit), what));
  }

  std::string_view text_;
  std::string source_;
  json& root_;
  VocabularyTables& tables_;
  bool vocab_only_;          // The file is what model.vocab would hold.
  std::vector<json*> open_;  // Only the last one grows, so the pointers stay valid.
  std::string key_;
  Place place_ = Place::kTree;
  bool in_model_ = false;
  std::size_t merge_count_ = 0;
  int64_t tree_values_ = 0;
};

}  // namespace

std::string read_vocabulary_file(const Path& path) {
  std::string text = read_file(path, kMaxFileSize);
  if (text.starts_with("version https://git-lfs")) {
    throw UserError(
        fmt::format("{}: this is a Git LFS pointer, not the file. Run `git lfs pull` in its folder.", path.string()));
  }
  return text;
}

VocabularyTables read_vocab_json(const Path& path) {
  const std::string text = read_vocabulary_file(path);
  json root;
  VocabularyTables tables;
  Reader reader(text, path.string(), root, tables, /*vocab_only=*/true);
  json::sax_parse(text, &reader);
  if (tables.ids.empty()) {
    throw UserError(fmt::format("{}: the file must be a table of at least one token. Restore the model's own file.",
                                path.string()));
  }
  return tables;
}

json read_tokenizer_document(const Path& path, VocabularyTables& tables) {
  const std::string text = read_vocabulary_file(path);
  json root;
  Reader reader(text, path.string(), root, tables, /*vocab_only=*/false);
  json::sax_parse(text, &reader);
  return root;
}

}  // namespace shardfit
