#include "checkpoint/model_writer.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/result_files.h"
#include "tuning/expert_adapters.h"
#include "tuning/lora_config.h"
#include "weights/elements.h"
#include "weights/safetensors.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kCopyElements = 1 << 16;  // Small, because no plan counts it.
constexpr const char* kWaitingFile = "transposed.tmp";

void copy_bytes(const File& from, Bytes begin, Bytes size, const File& into, Bytes offset) {
  std::vector<char> buffer(kCopyElements);
  for (Bytes done; done < size;) {
    const Bytes piece = std::min(size - done, Bytes{kCopyElements});
    from.read_at(begin + done, buffer.data(), piece);
    into.write_at(offset + done, buffer.data(), piece);
    done += piece;
  }
}

void copy_side_file(const SideFile& file, const Path& folder) {
  fs::create_directories((folder / file.name).parent_path());
  copy_bytes(*file.content, {}, file.content->size(), File::create(folder / file.name), {});
}

// Without a score head that has a file of its own.
std::vector<TensorSpec> tensors_among_weights(const ModelSpec& spec) {
  std::vector<TensorSpec> tensors = spec.all_tensors();
  if (spec.score && !spec.score->file.empty()) tensors.resize(tensors.size() - spec.score->tensors.size());
  return tensors;
}

[[noreturn]] void cannot_save(const Path& folder, const fs::filesystem_error& error) {
  throw RunError(fmt::format("{}: cannot save the model: {}. Check the folder's free space and permissions.",
                             folder.string(), error.code().message()));
}

}  // namespace

ModelWriter::ModelWriter(const PreparedJob& prepared, Path folder, Bytes shard_size)
    : folder_(std::move(folder)),
      partial_(folder_ / kPartialResult),
      dtype_(prepared.job.compute),
      wants_frozen_(prepared.tuning.adapters.empty()) {
  try {
    recover_result(folder_);
    fs::create_directories(partial_);
    for (const SideFile& file : prepared.side_files) copy_side_file(file, partial_);
    if (wants_frozen_) {
      start_model(prepared, shard_size);
    } else {
      start_adapter(prepared);
    }
    if (const std::optional<ScoreHead>& score = prepared.spec.score; score && !score->file.empty()) {
      std::vector<SavedTensor> saved(score->tensors.size());
      std::ranges::transform(score->tensors, saved.begin(), [](const TensorSpec& each) {
        return SavedTensor{each.name, each};
      });
      start_file(score->file, saved);
    }
  } catch (const fs::filesystem_error& error) {
    discard();
    cannot_save(folder_, error);
  } catch (const std::exception&) {
    discard();
    throw;
  }
}

void ModelWriter::start_adapter(const PreparedJob& prepared) {
  const ModelSpec& spec = prepared.spec;
  std::vector<SavedTensor> saved;
  const auto add = [&](const TensorSpec& tensor) {
    saved.push_back({tensor.name, {name_in_adapter(spec, tensor.name), tensor.shape}});
  };
  const std::vector<TensorSpec> tensors = tensors_among_weights(spec);
  for (const TensorSpec& tensor : tensors) {
    if (!prepared.tuning.frozen.contains(tensor.name) || prepared.saved_frozen.contains(tensor.name)) add(tensor);
    const auto adapter = prepared.tuning.adapters.find(tensor.name);
    if (adapter == prepared.tuning.adapters.end()) continue;
    for (const TensorSpec& half : adapter_pair(tensor, adapter->second.rank)) add(half);
  }
  const std::vector<StackAdapterTensor> on_stacks = stack_adapter_tensors(spec, prepared.tuning);
  for (const StackAdapterTensor& half : on_stacks) {
    saved.push_back({half.tensor.name, {name_in_adapter(spec, half.peft_name), half.tensor.shape}});
  }
  start_file(kAdapterWeightsFile, saved);
  for (const StackAdapterTensor& half : on_stacks) {
    if (half.interleaved > 0) defer(half.tensor.name, half.interleaved, half.tensor.elements() / half.interleaved);
  }
  for (const TensorSpec& tensor : tensors) {
    if (prepared.saved_frozen.contains(tensor.name)) copy_converted(prepared.weights.at(tensor.name), tensor);
  }
}

void ModelWriter::copy_converted(const StoredTensor& stored, const TensorSpec& tensor) const {
  std::vector<float> values;
  for (int64_t first = 0; first < tensor.elements(); first += kCopyElements) {
    values.resize(std::min(kCopyElements, tensor.elements() - first));
    read_elements(stored, first, values);
    write(tensor.name, first, values);
  }
}

void ModelWriter::defer(const std::string& tensor, int64_t rows, int64_t columns) {
  Bytes offset;
  if (turned_.empty()) {
    files_.push_back(File::create(partial_ / kWaitingFile));
  } else {
    offset = turned_.back().from.offset + size_of(dtype_) * (turned_.back().rows * turned_.back().columns);
  }
  const Place waiting{files_.size() - 1, offset};
  turned_.push_back({waiting, std::exchange(places_.at(tensor), waiting), rows, columns});
}

void ModelWriter::turn(const Turned& matrix) const {
  const File from = File::open_for_reading(partial_ / kWaitingFile);
  const Bytes size = size_of(dtype_);
  const int64_t step = ceil_div(kCopyElements, matrix.rows);
  std::vector<char> run((size * step).count);
  std::vector<char> band(run.size() * matrix.rows);
  for (int64_t first = 0; first < matrix.columns; first += step) {
    const int64_t columns = std::min(step, matrix.columns - first);
    for (int64_t row = 0; row < matrix.rows; ++row) {
      from.read_at(matrix.from.offset + size * (row * matrix.columns + first), run.data(), size * columns);
      for (int64_t i = 0; i < columns; ++i) {
        std::copy_n(&run[(size * i).count], size.count, &band[(size * (i * matrix.rows + row)).count]);
      }
    }
    files_[matrix.to.file].write_at(matrix.to.offset + size * (first * matrix.rows), band.data(),
                                    size * (columns * matrix.rows));
  }
}

void ModelWriter::start_model(const PreparedJob& prepared, Bytes shard_size) {
  std::vector<TensorSpec> tensors = tensors_among_weights(prepared.spec);
  for (const auto& [entry, file] : prepared.unused) {
    tensors.push_back({entry.name, entry.shape});
    if (!entry.tensor.coding) own_types_[entry.name] = entry.tensor.dtype;
  }
  for (const std::string& name : prepared.spec.wide_vectors) own_types_[name] = DType::kFloat32;
  std::vector<std::vector<SavedTensor>> shards;
  Bytes filled;
  Bytes total;
  for (const TensorSpec& tensor : tensors) {
    const SavedTensor saved{tensor.name, tensor};
    const Bytes size = element_size(saved) * tensor.elements();
    if (shards.empty() || filled + size > shard_size) {
      shards.emplace_back();
      filled = {};
    }
    shards.back().push_back(saved);
    filled += size;
    total += size;
  }

  Json file_of = Json::object();
  for (const std::vector<SavedTensor>& shard : shards) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", files_.size() + 1, shards.size());
    start_file(shards.size() == 1 ? kWeightsFile : name, shard);
    for (const SavedTensor& tensor : shard) file_of[tensor.name] = name;
  }
  if (shards.size() > 1) {
    write_json(partial_ / kShardIndexFile, {{"metadata", {{"total_size", total.count}}}, {"weight_map", file_of}});
  }
  for (const auto& [entry, file] : prepared.unused) {
    const Place& place = places_.at(entry.name);
    const StoredTensor& stored = entry.tensor;
    if (stored.coding || !stored.new_row.empty()) {
      copy_converted(stored, {entry.name, entry.shape});
    } else {
      copy_bytes(*file, stored.offset, size_of(stored.dtype) * stored.elements, files_[place.file], place.offset);
    }
  }
}

void ModelWriter::start_file(const std::string& name, std::vector<SavedTensor> tensors) {
  // Wide types come first, so that every tensor is aligned.
  std::ranges::stable_sort(tensors, std::greater(), [this](const SavedTensor& tensor) { return element_size(tensor); });
  std::vector<TensorSpec> listed;
  listed.reserve(tensors.size());
  for (const SavedTensor& tensor : tensors) listed.push_back(tensor.in_file);
  const std::string header = safetensors_header(listed, dtype_, own_types_);
  Bytes offset{std::ssize(header)};
  files_.push_back(File::create(partial_ / name));
  files_.back().write_at({0}, header.data(), offset);
  for (const SavedTensor& tensor : tensors) {
    places_[tensor.name] = {files_.size() - 1, offset};
    offset += element_size(tensor) * tensor.in_file.elements();
  }
}

DType ModelWriter::type_of(const std::string& tensor) const {
  const auto own = own_types_.find(tensor);
  return own == own_types_.end() ? dtype_ : own->second;
}

void ModelWriter::write(const std::string& tensor, int64_t first_element, std::span<const float> values) const {
  const Place& place = places_.at(tensor);
  const DType type = type_of(tensor);
  files_[place.file].write_at(place.offset + size_of(type) * first_element, narrowed(values, type).data(),
                              size_of(type) * std::ssize(values));
}

void ModelWriter::write(const std::string& tensor, int64_t first_element, const void* values, int64_t elements) const {
  if (type_of(tensor) != dtype_) {
    std::vector<float> wide(elements);
    widen_elements(static_cast<const uint16_t*>(values), dtype_, wide);
    return write(tensor, first_element, wide);
  }
  const Place& place = places_.at(tensor);
  files_[place.file].write_at(place.offset + size_of(dtype_) * first_element, values, size_of(dtype_) * elements);
}

void ModelWriter::commit() {
  for (const Turned& matrix : turned_) turn(matrix);
  if (!turned_.empty()) {
    files_.pop_back();
    fs::remove(partial_ / kWaitingFile);
  }
  for (const File& file : files_) file.sync();  // A failed write is reported to the descriptor that made it.
  install_result(folder_);
}

void ModelWriter::discard() noexcept {
  std::error_code ignored;
  fs::remove_all(partial_, ignored);
}

}  // namespace shardfit
