// Where each tensor of a model lies in its weight files: safetensors, or PyTorch's .bin.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "arch/model_spec.h"
#include "base/dtype.h"
#include "base/files.h"
#include "weights/coding.h"

namespace shardfit {

struct StoredTensor {
  Path file;
  Bytes offset;  // Of its first element, from the start of the file.
  DType dtype = DType::kFloat32;
  int64_t elements = 0;  // In the file, row-major.
  // For a vocabulary that has grown: the row that each row beyond those elements starts as.
  std::vector<float> new_row;
  // If there is one, it gives the elements, in fp32, and `file` and `offset` only say where its codes are.
  std::shared_ptr<const Coding> coding = {};

  std::vector<FileRange> ranges() const {
    return coding ? coding->ranges() : std::vector{FileRange{file, offset, size_of(dtype) * elements}};
  }
};

// By the names of ModelSpec::all_tensors(); it has exactly those.
using WeightIndex = std::map<std::string, StoredTensor>;

// Renames the tensors of `spec` as the files name them (without "model.", say), so that a saved model keeps the
// source's names, and sets stored_dtype and quantization.found. Reads headers only, unless a tied model stores its head
// too: if that differs from the embedding, `spec` gets it as its own. Throws UserError for a missing, truncated or
// malformed file.
void fit_to_weights(const Path& model_folder, ModelSpec& spec);

// Makes room for `tokens` ids. A vocabulary that is too small grows to the next multiple of 64; no other changes.
void grow_vocabulary(ModelSpec& spec, int64_t tokens);

// Reads headers only, unless the vocabulary has grown: `new_row` is then the mean of the stored rows. A stored head is
// ignored where `spec` has no output. Throws UserError for a missing, truncated or malformed file, and for a tensor
// that is absent, of another shape than `spec` says, of an unsupported type, or unexpected.
WeightIndex index_weights(const Path& model_folder, const ModelSpec& spec);

// The score head, if it has a file of its own and `folder` has that. index_weights() includes it, and leaves out a
// score head that it does not find.
WeightIndex index_score_file(const Path& folder, const ModelSpec& spec);

struct StoredEntry {
  std::string name;
  std::vector<int64_t> shape;
  StoredTensor tensor;
};

// Those that spec.unused_prefixes names. Throws UserError, also for a tensor of an unsupported type.
std::vector<StoredEntry> index_unused(const Path& model_folder, const ModelSpec& spec);

// The tensors of one safetensors or .bin file, such as an adapter, by name. Throws UserError for a missing, truncated
// or malformed file, and for a tensor of an unsupported type.
std::map<std::string, StoredEntry> read_weight_file(const Path& file);

}  // namespace shardfit
