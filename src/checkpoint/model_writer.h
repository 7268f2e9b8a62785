// The files of a saved model. They are made in a hidden folder, and moved into place once they are complete.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "launch/engine.h"

namespace shardfit {

class ModelWriter {
 public:
  // Writes everything but the values of the weights. All methods throw RunError.
  ModelWriter(const PreparedJob& prepared, Path folder);

  // `values` are in the job's compute type.
  void write(const std::string& tensor, int64_t first_element, const void* values, int64_t elements) const;

  void commit();
  void discard() noexcept;

 private:
  struct Place {
    std::size_t file;
    Bytes offset;
  };

  void start_weight_files(const ModelSpec& spec);

  Path folder_;
  Path partial_;
  DType dtype_;
  std::vector<File> files_;
  std::map<std::string, Place> places_;
};

}  // namespace shardfit
