// How a model's files are quantised, if they are.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/format.h"

namespace shardfit {

struct StoredQuantization {
  bool decoded = false;  // FP8 or MXFP4: decoded while loading, and from then on weights like any others.

  // bitsandbytes' formats, which stay packed. config.json names one, and the modules that it spares.
  Format claimed;
  std::vector<std::string> spared;
  std::optional<std::map<std::string, Format>> found;  // By tensor, once the files have been seen. This wins.

  bool packed() const { return found ? !found->empty() : claimed.packed(); }
  // Of a linear layer's matrix. For int8 it may lack the block.
  Format format_of(const std::string& matrix) const;
};

class ConfigFile;
struct ModelSpec;

// Reads quantization_config, if there is one. A method that cannot be read sets `cannot_train`.
void read_quantization(const ConfigFile& config, ModelSpec& spec);

}  // namespace shardfit
