// A model's modules under the names that transformers gives them, and PEFT's ways of matching those.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "arch/model_spec.h"
#include "tokenizer/pattern.h"

namespace shardfit {

// "model.norm.weight" gives "model.norm".
std::string module_of(const std::string& tensor);

// "model.norm" gives "norm".
std::string last_part(const std::string& module);

// Whether `module` is `name`, or ends in it after a dot.
bool is_called(std::string_view module, std::string_view name);

// One of the matrices of a layer, which may take an adapter.
bool is_linear(const TensorSpec& tensor);

// The last parts of the names of the modules that have weights, each once, in the model's order.
std::vector<std::string> short_names(const std::vector<TensorSpec>& tensors);

// A regular expression that must match a whole name.
class NamePattern {
 public:
  NamePattern(const std::string& regex, std::string place);  // These throw UserError, starting with `place`.
  bool matches(const std::string& name) const;

 private:
  std::string place_;
  Pattern pattern_;
};

}  // namespace shardfit
