#include "config/quantization.h"

#include <fmt/core.h>

#include "base/text.h"

namespace shardfit::config {
namespace {

struct QuantizationNames {
  std::string_view bits;
  std::string_view method;
  std::string_view code;
  std::string_view nested;
};

constexpr QuantizationNames quantization_names(bool is_swift) {
  if (is_swift) return {"quant_bits", "quant_method", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant"};
  return {"quantization_bit", "quantization_method", "quantization_type", "double_quantization"};
}

// ms-swift quantises only if both keys are there. Version 2 had the one, under its older name.
void require_both_keys(Settings& settings, const QuantizationNames& names, int64_t bits) {
  if (settings.broken(names.bits) || settings.broken(names.method)) return;
  const bool has_method = settings.given(names.method) != nullptr;
  if (bits == 0 && has_method && settings.given(names.bits) == nullptr) {
    settings.refuse(names.method, "this needs quant_bits as well. Add --quant_bits 4, or remove it.");
  } else if (bits != 0 && !has_method && settings.cite(names.bits).name != "quantization_bit") {
    settings.refuse(names.bits, "this needs quant_method as well. Add --quant_method bnb, or remove it.");
  }
}

}  // namespace

Section quantization_keys(bool is_swift) {
  const QuantizationNames names = quantization_names(is_swift);
  return {"Quantisation",
          {
              number_key(names.bits, "", whole_numbers(0, 64),
                         "Hold the layers' frozen matrices in 4 bits, as for QLoRA, or with 8 in int8.")
                  .formerly(is_swift ? "quantization_bit" : ""),
              text_key(names.method, is_swift ? "" : "bnb", "Only bnb, for the formats of bitsandbytes."),
              choice_key(names.code, "nf4", "The 4-bit code", "nf4 fp4"),
              flag_key(names.nested, "Quantise the scales too, which saves 0.37 bits a weight.", "true"),
          }};
}

Format read_base_format(Settings& settings, bool is_swift) {
  const QuantizationNames names = quantization_names(is_swift);
  const int64_t bits = settings.integer(names.bits);
  const std::string method = lower(settings.text(names.method));
  if ((bits != 0 || is_swift) && !method.empty() && !is_one_of(method, "bnb bitsandbytes")) {
    settings.refuse(names.method, fmt::format("{} is not supported. Use bnb, with the model's 16-bit, FP8 or bnb-4bit "
                                              "release.",
                                              in_quotes(method)));
  }
  if (is_swift) require_both_keys(settings, names, bits);
  if (bits != 0 && bits != 4 && bits != 8) {
    settings.refuse(names.bits, fmt::format("there is no format of {}. Use 4 or 8.", counted(bits, "bit")));
  }
  if (bits == 4) {
    return {settings.text(names.code) == "nf4" ? Code::kNf4 : Code::kFp4, kFourBitBlock, settings.flag(names.nested)};
  }
  settings.set_aside(fmt::format("{} {} {}", names.code, names.nested, bits == 0 ? names.method : ""));
  return {bits == 8 ? Code::kInt8 : Code::kPlain};
}

Format read_base_format(Settings& settings, bool is_swift, Method method, std::string_view method_key) {
  const Format format = read_base_format(settings, is_swift);
  if (format.packed() && method != Method::kLora && !settings.broken(method_key)) {
    settings.refuse(quantization_names(is_swift).bits,
                    fmt::format("quantised weights cannot be trained, and {}. Use lora, or remove this key; "
                                "`optim: adamw_8bit` saves memory with any method.",
                                stated(settings.cite(method_key))));
  }
  return format;
}

}  // namespace shardfit::config
