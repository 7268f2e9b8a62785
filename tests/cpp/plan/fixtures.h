// Models, rows and hardware for the planner's tests.
#pragma once

#include <random>
#include <string>

#include "hardware/assumed_rates.h"
#include "plan/plan.h"
#include "support/files.h"

namespace shardfit::test {

inline ModelSpec llama(int hidden, int mlp, int layers, int heads, int kv_heads, int vocabulary, bool tied) {
  std::string json = R"({"model_type": "llama", "rms_norm_eps": 1e-5, "max_position_embeddings": 8192)";
  for (const auto& [key, value] : {std::pair{"hidden_size", hidden},
                                   {"intermediate_size", mlp},
                                   {"num_hidden_layers", layers},
                                   {"num_attention_heads", heads},
                                   {"num_key_value_heads", kv_heads},
                                   {"vocab_size", vocabulary}}) {
    json += ", \"" + std::string(key) + "\": " + std::to_string(value);
  }
  json += std::string(", \"tie_word_embeddings\": ") + (tied ? "true}" : "false}");
  return read_model_spec(TempDir().write("config.json", json));
}

inline ModelSpec llama_135m() { return llama(576, 1536, 30, 9, 3, 49152, true); }
inline ModelSpec llama_70b() { return llama(8192, 28672, 80, 64, 8, 128256, false); }

// Adapters of rank 16 on every matrix from `first_layer` on.
inline Tuning lora_on(const ModelSpec& spec, int64_t first_layer = 0) {
  Tuning tuning{.frozen = {spec.embedding.name, spec.final_norm[0].name}};
  if (spec.head) tuning.frozen.insert(spec.head->name);
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    for (const TensorSpec& tensor : spec.tensors_of_layer(layer)) {
      tuning.frozen.insert(tensor.name);
      if (layer >= first_layer && tensor.shape.size() == 2) tuning.adapters[tensor.name] = {.rank = 16, .scale = 1};
    }
  }
  return tuning;
}

// Mostly short rows, and the longest last.
inline Workload uneven_rows(int count, int longest) {
  std::mt19937 random(1);
  Workload workload;
  for (int row = 1; row < count; ++row) {
    const int tokens = 2 + static_cast<int>((random() % (longest - 1)) * (random() % 100) / 100);
    workload.train.push_back({tokens, 1 + static_cast<int>(random() % (tokens - 1))});
  }
  workload.train.push_back({longest, longest / 2});
  workload.data = mib(1);
  return workload;
}

inline Hardware cpu_ranks(int ranks, Bytes each, std::optional<Bytes> host = std::nullopt) {
  Hardware hardware;
  hardware.ranks.assign(ranks, {"CPU", 0, each, 0, 1, cpu_rates(1, ranks), std::nullopt});
  hardware.nodes.emplace_back().host = host;
  return hardware;
}

}  // namespace shardfit::test
