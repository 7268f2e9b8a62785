#include "config/accelerate.h"

#include "base/text.h"

namespace shardfit::config {
namespace {

Value variable(const char* name) { return scalar(name, kEnvironment, environment(name).value_or("")); }

bool names_a_precision(const Settings& settings) {
  if (settings.flag("bf16") || settings.flag("fp16")) return true;
  return settings.keys().is_swift ? settings.text("torch_dtype") != "auto" : settings.flag("pure_bf16");
}

void adopt_mixed_precision(Settings& settings, Problems& problems) {
  Value precision = variable("ACCELERATE_MIXED_PRECISION");
  const std::string word = lower(trim(precision.text));
  if (word.empty() || word == "no" || names_a_precision(settings)) return;
  if (is_one_of(word, "bf16 fp16")) {
    settings.replace(word, scalar(word, "the variable " + precision.name, "true"));
  } else {
    problems.expected(precision, "no, bf16 or fp16");
  }
}

}  // namespace

void adopt_accelerate_variables(Settings& settings, Problems& problems) {
  adopt_mixed_precision(settings, problems);

  const Value use_cpu = variable("ACCELERATE_USE_CPU");
  if (use_cpu.flag() == true && settings.given("device") == nullptr) settings.replace("use_cpu", use_cpu);

  const Value file = variable("ACCELERATE_DEEPSPEED_CONFIG_FILE");
  if (variable("ACCELERATE_USE_DEEPSPEED").flag() == true && !file.is_empty() && lower(file.text) != "none" &&
      settings.given("deepspeed") == nullptr) {
    settings.replace("deepspeed", file);
  }
}

void read_accelerator_config(Settings& settings) {
  const Value config = settings.map("accelerator_config", R"(a map, such as {"dispatch_batches": false})");
  for (const Value& entry : config.items) {
    if (entry.is_empty() || entry.text == "None") continue;
    if (entry.name == "split_batches" && entry.flag() != false) settings.adopt("split_batches", entry);
    if (const Value* steps = entry.name == "gradient_accumulation_kwargs" ? entry.find("num_steps") : nullptr) {
      if (settings.integer("gradient_accumulation_steps") == 1) settings.set_aside("gradient_accumulation_steps");
      settings.adopt("gradient_accumulation_steps", *steps);
    }
  }
  if (settings.keys().is_swift) settings.set_aside("split_batches");  // ms-swift deals the rows itself.
}

}  // namespace shardfit::config
