// The files of a saved model or adapter. They are made in a hidden folder, and moved into place once they are complete.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "launch/engine.h"

namespace shardfit {

constexpr Bytes kDefaultShardSize{5'000'000'000};  // The Trainer's. A larger tensor gets a shard of its own.

class ModelWriter {
 public:
  // Writes everything but the values of the weights: for LoRA a PEFT adapter, otherwise the whole model.
  // All methods throw RunError.
  ModelWriter(const PreparedJob& prepared, Path folder, Bytes shard_size = kDefaultShardSize);

  // For a whole model, every tensor of the spec must be written. For an adapter, only those that are trained.
  // `tensor` is a name of the spec, or an adapter_tensor(). `values` are in the job's compute type.
  // Several threads may write at once.
  void write(const std::string& tensor, int64_t first_element, const void* values, int64_t elements) const;
  void write(const std::string& tensor, int64_t first_element, std::span<const float> values) const;

  void commit();
  void discard() noexcept;

 private:
  struct Place {
    std::size_t file;
    Bytes offset;
  };
  struct SavedTensor {
    std::string name;  // As write() gets it.
    TensorSpec in_file;
  };

  void copy_converted(const StoredTensor& stored, const TensorSpec& tensor) const;
  // A matrix that write() gets row by row, and the file holds transposed. It waits in a file of its own until commit().
  struct Turned {
    Place from;
    Place to;
    int64_t rows;
    int64_t columns;
  };

  void defer(const std::string& tensor, int64_t rows, int64_t columns);
  void turn(const Turned& matrix) const;
  void start_adapter(const PreparedJob& prepared);
  void start_model(const PreparedJob& prepared, Bytes shard_size);
  void start_file(const std::string& name, std::vector<SavedTensor> tensors);
  DType type_of(const std::string& tensor) const;
  Bytes element_size(const SavedTensor& tensor) const { return size_of(type_of(tensor.name)); }

  Path folder_;
  Path partial_;
  DType dtype_;
  std::map<std::string, DType> own_types_;  // Of the tensors that are copied through, and of wide vectors.
  bool wants_frozen_;
  std::vector<File> files_;
  std::map<std::string, Place> places_;
  std::vector<Turned> turned_;
};

}  // namespace shardfit
