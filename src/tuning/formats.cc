#include "tuning/formats.h"

#include <fmt/core.h>

#include "base/error.h"
#include "config/job_fields.h"

namespace shardfit {
namespace {

// What the model's files spare, its makers have found too sensitive. bitsandbytes cannot quantise stacks, though.
Format wanted_format(const TensorSpec& tensor, const StoredQuantization& stored, const Format& asked) {
  if (tensor.router) return stored.found ? stored.format_of(tensor.name) : Format();
  if (tensor.role == Role::kMatrix) return stored.packed() ? stored.format_of(tensor.name) : asked;
  if (tensor.role != Role::kStack || tensor.name.ends_with("bias")) return {};
  return stored.found && stored.found->contains(tensor.name) ? stored.format_of(tensor.name) : asked;
}

}  // namespace

void choose_formats(const Job& job, bool trains, TunedModel& model) {
  const StoredQuantization& stored = model.spec.quantization;
  const Format& asked = job.tuning.base_format;
  Tuning& tuning = model.tuning;
  tuning.narrow_moments = trains && job.optimizer.narrow_moments;
  tuning.beside_packed = job.compute == DType::kFloat32 ? model.spec.stored_dtype : job.compute;
  for (const std::string& name : model.spec.wide_vectors) {
    if (job.compute != DType::kFloat32 || tuning.beside_packed == DType::kFloat32) break;
    if (tuning.frozen.contains(name)) tuning.packed[name] = {.type = DType::kFloat32};
  }
  if (!stored.packed() && !asked.packed()) return;
  if (trains && job.tuning.method != Method::kLora) {
    throw UserError(fmt::format(
        "{} is quantised with bitsandbytes, and quantised weights cannot be trained. Set {} to lora, or use the "
        "model's 16-bit release.",
        job.model.name_or_path, key_of(job, "finetuning_type")));
  }

  Format other;  // Than was asked for.
  bool transposed = false;
  for (const TensorSpec& tensor : model.spec.all_tensors()) {
    Format format = wanted_format(tensor, stored, asked);
    if (!format.packed() || !tuning.frozen.contains(tensor.name) || model.from_adapter.contains(tensor.name)) continue;
    if (format.code == Code::kInt8) format.block = tensor.shape.back();
    if (asked.packed() && name_of(format) != name_of(asked)) other = format;
    transposed |= tensor.transposed && tensor.role == Role::kMatrix;
    tuning.packed[tensor.name] = format;
  }
  if (other.packed()) {
    model.notes.push_back(fmt::format("the model's files are quantised already, so its matrices stay {}, not {}.",
                                      name_of(other), name_of(asked)));
  }
  if (transposed) {
    model.notes.emplace_back(
        "this model stores its matrices transposed, so they are quantised in other blocks than bitsandbytes takes.");
  }
}

}  // namespace shardfit
