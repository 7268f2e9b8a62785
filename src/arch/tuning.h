// Which of a model's tensors are trained, and which adapters are added to it. The default is full tuning.
#pragma once

#include <map>
#include <set>
#include <string>

#include "base/format.h"

namespace shardfit {

// y += scale * B(A(dropout(x))), where A is [rank, in] and B is [out, rank].
struct Adapter {
  int64_t rank = 0;
  double scale = 0;
};

struct Tuning {
  // Full tensor names. The tensors of one TensorSlot are all frozen or all trained; so are the final norm's.
  std::set<std::string> frozen;
  std::map<std::string, Adapter> adapters;  // By the name of the layer's matrix, which is frozen.
  double dropout = 0;
  double b_rate = 1;                    // Multiplies the learning rate of each B.
  std::map<std::string, double> rates;  // Likewise, by the name of a tensor or of an adapter_tensor().
  double router_loss = 0;               // The weight of the routers' auxiliary loss.

  std::map<std::string, Format> packed;   // Frozen tensors that are held in a packed format, or wider than the rest.
  DType beside_packed = DType::kFloat32;  // If there are any, the type in which the other frozen tensors are held.
  bool narrow_moments = false;            // 8-bit AdamW.
};

// "x.q_proj.weight" gives "x.q_proj.lora_A.weight": the name in a WeightIndex, and to a ModelWriter.
inline std::string adapter_tensor(const std::string& matrix, char letter) {
  return matrix.substr(0, matrix.rfind('.')) + ".lora_" + letter + ".weight";
}

}  // namespace shardfit
