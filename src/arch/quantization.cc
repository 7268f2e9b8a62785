#include "arch/quantization.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "arch/family.h"
#include "base/text.h"

namespace shardfit {
namespace {

void read_bitsandbytes(const ConfigFile& settings, StoredQuantization& stored) {
  stored.spared = settings.texts("llm_int8_skip_modules");
  if (!settings.flag("load_in_4bit", false)) {
    stored.claimed = {Code::kInt8};
    return;
  }
  stored.claimed = {settings.text("bnb_4bit_quant_type", "fp4") == "nf4" ? Code::kNf4 : Code::kFp4, kFourBitBlock,
                    settings.flag("bnb_4bit_use_double_quant", false)};
}

// The reader of the weights tells the size of a block from the number of scales, which takes a power of two.
bool has_usual_blocks(const ConfigFile& settings) {
  return !settings.has("weight_block_size") ||
         std::ranges::all_of(settings.positives("weight_block_size", 2), [](double size) {
           return size < 0x1p30 && std::has_single_bit(static_cast<uint32_t>(size));
         });
}

}  // namespace

Format StoredQuantization::format_of(const std::string& matrix) const {
  if (found) return found->contains(matrix) ? found->at(matrix) : Format();
  const std::string dotted = "." + matrix;
  const auto is_within = [&dotted](const std::string& module) {
    return dotted.find(fmt::format(".{}.", module)) != std::string::npos;
  };
  return std::ranges::any_of(spared, is_within) ? Format() : claimed;
}

void read_quantization(const ConfigFile& config, ModelSpec& spec) {
  const std::optional<ConfigFile> settings = config.section("quantization_config");
  if (!settings) return;
  const bool has_bnb_keys = settings->flag("load_in_4bit", false) || settings->flag("load_in_8bit", false);
  const std::string method = lower(settings->text("quant_method", has_bnb_keys ? "bitsandbytes" : ""));
  const bool is_fp8 = method == "fp8" || method == "fbgemm_fp8" ||
                      (method == "compressed-tensors" && settings->text("format", "") == "float-quantized");
  if (method == "bitsandbytes" && has_bnb_keys) {
    read_bitsandbytes(*settings, spec.quantization);
  } else if (method == "mxfp4" || (is_fp8 && has_usual_blocks(*settings))) {
    spec.quantization.decoded = true;
  } else {
    const std::string name = method == "gptq"  ? "GPTQ"
                             : method == "awq" ? "AWQ"
                             : is_fp8          ? "FP8 in blocks that are no power of two"
                             : method.empty()  ? "a method that quantization_config does not name"
                                               : in_quotes(method);
    forbid_training(config, spec,
                    fmt::format("it is quantized with {}. Use its 16-bit, FP8 or bnb-4bit release; a job can "
                                "quantise the first two as it loads them",
                                name));
  }
}

}  // namespace shardfit
