#pragma once

#include <string>

#include "arch/model_spec.h"
#include "support/files.h"

namespace shardfit::test {

// A small Llama. `changes` holds JSON members, which replace those of the same name.
inline ModelSpec tiny_spec(const std::string& changes = "") {
  const TempDir dir;
  return read_model_spec(dir.write("config.json", R"({"model_type": "llama", "hidden_size": 48, "vocab_size": 10,
      "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 20,
      "max_position_embeddings": 4096)" + (changes.empty() ? "" : "," + changes) +
                                                      "}"));
}

}  // namespace shardfit::test
