#include "weights/weight_index.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <set>

#include "arch/family.h"
#include "arch/tower.h"
#include "base/error.h"
#include "base/text.h"
#include "weights/elements.h"
#include "weights/expert_files.h"
#include "weights/mean_row.h"
#include "weights/torch_file.h"
#include "weights/weight_files.h"

namespace shardfit {
namespace {

constexpr std::string_view kMismatchRemedy = "Check that config.json and the weights come from the same model.";
constexpr int64_t kVocabularyMultiple = 64;

// What may stand in place of the base model's prefix: nothing, in a model saved without its head class, or what a model
// that also reads images calls its text part.
constexpr std::array kOtherPrefixes = {
    "", "model.", "transformer.", "language_model.model.", "model.language_model.", "language_model."};

// Tables that the config determines, which older versions of transformers stored.
constexpr std::array kBufferEndings = {".inv_freq", ".attn.bias", ".attn.masked_bias"};

std::string stored_head_name(const ModelSpec& spec) {
  return spec.name_under(spec.stored_prefix, spec.head_module + ".weight");
}

// transformers has moved the tower under "model.", and taken a level out of SigLIP's names.
void rename_tower_as_stored(const FolderEntries& stored, ModelSpec& spec) {
  if (!spec.tower) return;
  TowerSpec tower = *spec.tower;
  for (const char* root : {"model.", ""}) {
    for (const char* inner : {"", "vision_model."}) {
      tower.store_under(root, inner);
      if (!stored.contains(tower.stored_name(tower.patch_layer + ".weight"))) continue;
      spec.tower = std::make_shared<const TowerSpec>(std::move(tower));
      return;
    }
  }
}

void rename_as_stored(const FolderEntries& stored, ModelSpec& spec) {
  rename_tower_as_stored(stored, spec);
  const std::string landmark = spec.final_norm.front().name.substr(spec.stored_prefix.size());
  if (stored.contains(spec.stored_prefix + landmark)) return;
  const auto* prefix =
      std::ranges::find_if(kOtherPrefixes, [&](const char* other) { return stored.contains(other + landmark); });
  if (prefix != kOtherPrefixes.end()) spec.store_under(*prefix);
}

bool is_unused(const ModelSpec& spec, std::string_view name) {
  return std::ranges::any_of(spec.unused_prefixes,
                             [name](const std::string& start) { return name.starts_with(start); });
}

// A tied matrix may be stored as the head alone.
FolderEntries::const_iterator find_tensor(const FolderEntries& stored, const std::string& name, const ModelSpec& spec) {
  const auto found = stored.find(name);
  return found == stored.end() && !spec.head && name == spec.embedding.name ? stored.find(stored_head_name(spec))
                                                                            : found;
}

[[noreturn]] void report_absent(const Path& folder, const std::string& name, const ModelSpec& spec) {
  const bool is_head = spec.head && name == spec.head->name;
  throw UserError(fmt::format("{}: the weights lack tensor {}. {}", folder.string(), name,
                              is_head
                                  ? "A model that was saved without its output layer can be trained only as an "
                                    "embedding model. If the head is the embedding, set tie_word_embeddings to true "
                                    "in config.json."
                                  : kMismatchRemedy));
}

std::string shape_text(const std::vector<int64_t>& shape) {
  constexpr std::size_t kShown = 8;
  std::vector<std::string> extents;
  for (std::size_t i = 0; i < shape.size() && i <= kShown; ++i) {
    extents.push_back(i < kShown ? std::to_string(shape[i]) : "...");
  }
  return fmt::format("[{}]", join(extents));
}

StoredTensor readable(const std::string& name, const FolderEntry& found) {
  const auto& [file, entry, coding] = found;
  if (!entry.dtype) {
    throw UserError(fmt::format(
        "{}: tensor {} has type {}, and only fp32, bf16 and fp16 can be trained. Use the model's 16-bit release.",
        file.string(), in_quotes(name, 200), in_quotes(entry.type_name)));
  }
  if (!entry.row_major) {
    throw UserError(
        fmt::format("{}: tensor {} is not contiguous. {}", file.string(), in_quotes(name, 200), how_to_save_again()));
  }
  return {file, entry.offset, *entry.dtype, entry.size.count / size_of(*entry.dtype).count, {}, coding};
}

StoredTensor checked(const FolderEntry& found, const TensorSpec& tensor, const ModelSpec& spec) {
  StoredTensor stored = readable(tensor.name, found);
  const bool by_token = tensor.name == spec.embedding.name || (spec.head && tensor.name == spec.head->name);
  const std::vector<int64_t> shape = by_token ? std::vector{spec.stored_vocabulary, spec.hidden} : tensor.shape;
  if (found.entry.shape != shape) {
    throw UserError(fmt::format("{}: tensor {} has shape {}, but config.json implies {}. {}", found.file.string(),
                                tensor.name, shape_text(found.entry.shape), shape_text(shape), kMismatchRemedy));
  }
  if (shape != tensor.shape) stored.new_row = mean_row(stored, spec.hidden);
  return stored;
}

bool have_same_values(const StoredTensor& one, const StoredTensor& other) {
  if (one.elements != other.elements) return false;
  if (one.file == other.file && one.offset == other.offset) return true;  // A .bin file may store the two once.
  constexpr int64_t kPieceElements = int64_t{1} << 18;
  std::vector<float> left;
  std::vector<float> right;
  for (int64_t first = 0; first < one.elements; first += kPieceElements) {
    left.resize(std::min(kPieceElements, one.elements - first));
    right.resize(left.size());
    read_elements(one, first, left);
    read_elements(other, first, right);
    if (std::memcmp(left.data(), right.data(), left.size() * sizeof(float)) != 0) return false;
  }
  return true;
}

// Tuning or merging may part the two matrices and leave the config as it was. As in transformers, the weights win.
void untie_distinct_head(const FolderEntries& stored, ModelSpec& spec) {
  if (spec.head || !spec.has_output) return;
  const auto head = stored.find(stored_head_name(spec));
  const auto embedding = stored.find(spec.embedding.name);
  if (head == stored.end() || embedding == stored.end()) return;
  const auto tensor_of = [](auto found) { return readable(found->first, found->second); };
  if (!have_same_values(tensor_of(head), tensor_of(embedding))) spec.head = {head->first, spec.embedding.shape};
}

}  // namespace

void fit_to_weights(const Path& model_folder, ModelSpec& spec) {
  const FolderEntries stored = read_folder_entries(model_folder);
  rename_as_stored(stored, spec);
  fit_experts(model_folder, stored, spec);
  untie_distinct_head(stored, spec);
  std::map<std::string, Format> packed;
  std::set<DType> types;
  std::set<DType> matrix_types;
  std::set<std::string> wide;
  for (const TensorSpec& tensor : spec.all_tensors()) {
    const auto found = find_tensor(stored, tensor.name, spec);
    if (found == stored.end()) continue;
    if (const std::shared_ptr<const Coding>& coding = found->second.coding) {
      if (coding->format().packed()) packed[tensor.name] = coding->format();
      continue;
    }
    const DType type = found->second.entry.dtype.value_or(DType::kFloat32);
    types.insert(type);
    if (tensor.shape.size() > 1) matrix_types.insert(type);
    if (type == DType::kFloat32) wide.insert(tensor.name);
  }
  spec.quantization.found = std::move(packed);
  if (matrix_types == std::set{spec.stored_dtype}) {  // Qwen3.5 keeps some vectors in fp32.
    if (spec.stored_dtype != DType::kFloat32) spec.wide_vectors = std::move(wide);
    return;
  }
  if (!types.empty()) spec.stored_dtype = types.size() == 1 ? *types.begin() : DType::kFloat32;
}

void grow_vocabulary(ModelSpec& spec, int64_t tokens) {
  if (tokens <= spec.vocabulary) return;
  if (tokens > kMaxVocabulary) {
    throw UserError(fmt::format("the tokenizer has ids up to {}, and the limit is {}. Use the model's own tokenizer.",
                                with_commas(tokens - 1), with_commas(kMaxVocabulary - 1)));
  }
  spec.vocabulary = spec.embedding.shape.front() = round_up(tokens, kVocabularyMultiple);
  if (spec.head) spec.head->shape.front() = spec.vocabulary;
}

WeightIndex index_weights(const Path& model_folder, const ModelSpec& spec) {
  FolderEntries stored = read_folder_entries(model_folder);
  ModelSpec fitted = spec;
  rename_as_stored(stored, fitted);
  WeightIndex index;
  const std::vector<TensorSpec> wanted = spec.all_tensors();
  for (const TensorSpec& tensor : fitted.all_tensors()) {
    const auto found = find_tensor(stored, tensor.name, fitted);
    if (found == stored.end() && spec.is_score(tensor.name)) break;  // It comes last.
    if (found == stored.end()) report_absent(model_folder, tensor.name, fitted);
    index.emplace(wanted[index.size()].name, checked(found->second, tensor, fitted));
    stored.erase(found);
  }

  stored.erase(stored_head_name(fitted));  // The second copy of a tied matrix, or a head that the job does without.
  for (const auto& [name, left] : stored) {
    const std::string_view view = name;
    if (is_unused(spec, view)) continue;
    if (std::ranges::any_of(kBufferEndings, [view](const char* ending) { return view.ends_with(ending); })) continue;
    throw UserError(fmt::format("{}: tensor {} is no part of the model that config.json describes. {}",
                                left.file.string(), in_quotes(name), kMismatchRemedy));
  }
  index.merge(index_score_file(model_folder, spec));
  return index;
}

WeightIndex index_score_file(const Path& folder, const ModelSpec& spec) {
  if (!spec.score || spec.score->file.empty() || !is_file(folder / spec.score->file)) return {};
  const Path file = folder / spec.score->file;
  const std::map<std::string, StoredEntry> entries = read_weight_file(file);
  WeightIndex index;
  for (const TensorSpec& tensor : spec.score->tensors) {
    const auto found = entries.find(tensor.name);
    if (found == entries.end() || found->second.shape != tensor.shape) {
      throw UserError(fmt::format("{}: it does not hold {} in the shape {}. Remove the file to draw a new head.",
                                  file.string(), tensor.name, shape_text(tensor.shape)));
    }
    index[tensor.name] = found->second.tensor;
  }
  return index;
}

std::vector<StoredEntry> index_unused(const Path& model_folder, const ModelSpec& spec) {
  std::vector<StoredEntry> unused;
  std::set<std::string> in_tower;
  if (const TowerSpec* tower = spec.used_tower()) {
    for (TensorSpec& tensor : tower->all_tensors()) in_tower.insert(std::move(tensor.name));
  }
  for (const auto& [name, found] : read_folder_entries(model_folder)) {
    // Old vision towers store a table of integers, which no loader reads.
    if (!is_unused(spec, name) || in_tower.contains(name) || name.ends_with(".position_ids")) continue;
    unused.push_back({name, found.entry.shape, readable(name, found)});
  }
  return unused;
}

std::map<std::string, StoredEntry> read_weight_file(const Path& file) {
  std::map<std::string, StoredEntry> tensors;
  for (const auto& [name, entry] : read_tensor_entries(file)) {
    tensors.emplace(name, StoredEntry{name, entry.shape, readable(name, {file, entry})});
  }
  return tensors;
}

}  // namespace shardfit
