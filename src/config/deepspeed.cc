#include "config/deepspeed.h"

#include <fmt/core.h>

#include "base/error.h"
#include "base/text.h"
#include "config/deepspeed_file.h"
#include "config/document.h"
#include "config/schedule_parameters.h"

namespace shardfit::config {
namespace {

// The keys whose "auto" is a key of the job.
constexpr std::pair<std::string_view, std::string_view> kSharedKeys[] = {
    {"train_micro_batch_size_per_gpu", kRowsKey},
    {"gradient_accumulation_steps", kAccumulationKey},
    {"gradient_clipping", "max_grad_norm"},
    {"bf16.enabled", "bf16"},
    {"bfloat16.enabled", "bf16"},
    {"fp16.enabled", "fp16"},
    {"tensor_parallel.autotp_size", "deepspeed_autotp_size"},
    {"sequence_parallel_size", "sequence_parallel_size"},
    {"zero_optimization.zero_hpz_partition_size", "zero_hpz_partition_size"},
    {"optimizer.params.lr", "learning_rate"},
    {"optimizer.params.eps", "adam_epsilon"},
    {"optimizer.params.weight_decay", "weight_decay"},
};

constexpr std::string_view kFixedPaths[] = {"train_batch_size", "bf16.enabled", "bfloat16.enabled", "fp16.enabled",
                                            "data_types.grad_accum_dtype"};

// Configurations that the peers ship. All else in those files is "auto", or has no effect here.
struct Preset {
  std::string_view names;  // ms-swift's.
  std::string_view file;   // LLaMA-Factory's, in the folder examples/deepspeed of its checkout.
  int stage;
  bool offloads = false;  // The optimizer, and in stage 3 the weights too.
};

constexpr Preset kPresets[] = {
    {"zero0", "ds_z0_config.json", 0},
    {"zero1", "ds_z1_config.json", 1},
    {"zero2 default-zero2", "ds_z2_config.json", 2},
    {"zero3 default-zero3", "ds_z3_config.json", 3},
    {"zero2_offload zero2-offload", "ds_z2_offload_config.json", 2, true},
    {"zero3_offload zero3-offload", "ds_z3_offload_config.json", 3, true},
};

// What `setting` stands for, given that there is no such file.
DeepSpeedSettings read_preset(const Value& setting, Problems& problems) {
  for (const Preset& preset : kPresets) {
    const bool is_example = ("/" + setting.text).ends_with(fmt::format("/examples/deepspeed/{}", preset.file));
    if (!is_example && !is_one_of(setting.text, preset.names)) continue;
    if (is_example) {
      problems.notes.push_back(
          fmt::format("There is no file {}, so LLaMA-Factory's example of that name is used: stage {}, {} offload.",
                      in_quotes(setting.text, 400), preset.stage, preset.offloads ? "with" : "without"));
    }
    DeepSpeedSettings result;
    result.zero.stage = preset.stage;
    result.fixed.push_back(scalar("deepspeed preset", setting.origin, split_list(preset.names, ' ').front()));
    if (preset.offloads) result.zero.optimizer_tier = Tier::kHost;
    if (preset.offloads && preset.stage == 3) result.zero.parameter_tier = Tier::kHost;
    return result;
  }
  problems.add(setting,
               fmt::format("there is no file {}. Correct the path, name a preset (zero0 to zero3, zero2_offload or "
                           "zero3_offload), or remove the key to let the planner choose the stage.",
                           in_quotes(setting.text, 400)));
  return {};
}

Value renamed(Value value, std::string name) {
  value.name = std::move(name);
  return value;
}

class Reader {
 public:
  Reader(const Value& root, Settings& settings, Problems& problems)
      : file_(root, problems), settings_(settings), problems_(problems) {}

  DeepSpeedSettings read(const std::string& name) {
    for (const auto& [path, key] : kSharedKeys) {
      if (const Value* literal = file_.literal(path)) settings_.adopt(key, *literal);
    }
    if (const Value* total = number("train_batch_size", whole_numbers(1))) result_.train_batch_size = *total;
    const bool schedule_sets_rate = read_scheduler();
    read_optimizer(schedule_sets_rate);
    read_zero();
    read_gradients();
    read_loss_scale();
    for (const std::string_view path : kFixedPaths) {
      if (const Value* literal = file_.literal(path)) result_.fixed.push_back(*literal);
    }
    if (!file_.without_effect().empty()) {
      problems_.notes.push_back(
          fmt::format("These keys of {} have no effect: {}.", name, join(file_.without_effect())));
    }
    return std::move(result_);
  }

 private:
  // A literal within `range`; null if there is none, or after reporting it.
  const Value* number(std::string_view path, const Range& range) {
    const Value* value = file_.literal(path);
    if (value == nullptr || range.holds(*value)) return value;
    problems_.expected(*value, range.described() + " or \"auto\"");
    return nullptr;
  }

  bool flag(std::string_view path, bool absent) {
    const Value* value = file_.literal(path);
    if (value == nullptr) return absent;
    if (!value->flag()) problems_.expected(*value, "true or false");
    return value->flag().value_or(absent);
  }

  // For a block that lacks `parameter`. DeepSpeed would take its default even over a value that the user gave.
  void use_default(const Value& block, std::string_view parameter, std::string_view key, const std::string& fallback) {
    const Value value = scalar(std::string(parameter), block.origin, fallback);
    const Value* given = settings_.given(key);
    if (given == nullptr && key == "warmup_steps") given = settings_.given("warmup_ratio");
    if (given != nullptr) {
      if (given->number() == value.number()) return;
      problems_.notes.push_back(fmt::format("{}: {} has no {}, so it counts that {}. DeepSpeed would use {}.",
                                            block.origin, block.name, parameter, stated(*given), fallback));
      return;
    }
    if (settings_.cite(key).number() != value.number()) {
      problems_.warnings.push_back(
          fmt::format("{}: {} has no {}, so DeepSpeed's default of {} applies. Give {} for another value.",
                      block.origin, block.name, parameter, fallback, key));
    }
    settings_.replace(key, value);
  }

  // Null also for a block whose type and parameters are null, which is how DeepSpeed's defaults are written out.
  const Value* typed_block(const std::string& name) const {
    return file_.find(name + ".type") != nullptr || file_.find(name + ".params") != nullptr ? file_.find(name)
                                                                                            : nullptr;
  }

  void warn_if_unused(std::string_view key, const Value& winner) {
    const Value* value = settings_.given(key);
    if (value == nullptr || value->number() == 0) return;
    problems_.warnings.push_back(
        fmt::format("{}: {} is not used, because {} at {} takes its place. Remove one of them.", value->origin,
                    value->name, winner.name, winner.origin));
  }

  // Returns whether the schedule has a peak rate of its own, which leaves the optimizer's unused.
  bool read_scheduler() {
    const Value* block = typed_block("scheduler");
    if (block == nullptr) return false;
    constexpr std::string_view kTypes = "WarmupLR WarmupDecayLR WarmupCosineLR";
    const Value* type = file_.find("scheduler.type");
    if (type == nullptr || !is_one_of(type->text, kTypes)) {
      problems_.add(type != nullptr ? *type : *block,
                    fmt::format("{}. Use {}, or remove the block and set lr_scheduler_type.",
                                type != nullptr ? type->shown() + " is not supported" : "the block has no type",
                                alternatives(kTypes)));
      return false;
    }
    const Value* given = file_.find("scheduler.params");
    const Value& parameters = given != nullptr ? *given : *block;
    ScheduleSettings schedule;
    schedule.type = type->text;
    read_schedule_parameters(parameters, settings_.number("learning_rate"), schedule, problems_);
    warn_if_unused("lr_scheduler_type", *block);
    warn_if_unused("lr_scheduler_kwargs", *block);

    // The parameter, if it is a valid literal.
    const auto literal = [&](const std::string& name) -> std::optional<Value> {
      if (!schedule.numbers.contains(name)) return std::nullopt;
      return renamed(*parameters.find(name), "scheduler.params." + name);
    };
    if (const auto steps = literal("warmup_num_steps")) {
      settings_.adopt("warmup_steps", *steps);
      warn_if_unused("warmup_ratio", *steps);
    } else if (parameters.find("warmup_num_steps") == nullptr) {
      use_default(parameters, "warmup_num_steps", "warmup_steps", "1000");
    }
    // It sets the schedule's length, not the run's.
    if (const auto total = literal("total_num_steps")) {
      if (settings_.number("max_steps") > 0) settings_.adopt("max_steps", *total);
      result_.fixed.push_back(*total);
    }
    const bool has_peak = parameters.find("warmup_max_lr") != nullptr;
    if (const auto peak = literal("warmup_max_lr")) settings_.adopt("learning_rate", *peak);
    if (!has_peak && type->text == "WarmupDecayLR") use_default(parameters, "warmup_max_lr", "learning_rate", "0.001");
    result_.schedule = std::move(schedule);
    return has_peak || type->text == "WarmupDecayLR";
  }

  void read_optimizer(bool schedule_sets_rate) {
    const Value* block = typed_block("optimizer");
    if (block == nullptr) return;
    const Value* type = file_.find("optimizer.type");
    if (type == nullptr) {
      problems_.add(*block, R"(the block has no type. Add "type": "AdamW".)");
      return;
    }
    if (!is_one_of(lower(type->text), "adam adamw")) {
      problems_.add(*type, fmt::format("{} is not supported yet. Use \"AdamW\".", type->shown()));
      return;
    }
    result_.has_optimizer = true;

    // Type Adam is AdamW too, unless adam_w_mode is off.
    const bool decoupled = flag("optimizer.params.adam_w_mode", true) || lower(type->text) == "adamw";
    const bool is_torch_adamw = flag("optimizer.params.torch_adam", false) && decoupled;
    const auto fill = [&](std::string_view parameter, std::string_view key, const std::string& fallback) {
      if (file_.find(fmt::format("optimizer.params.{}", parameter)) != nullptr) return;
      use_default(renamed(*block, "optimizer.params"), parameter, key, fallback);
    };
    if (!schedule_sets_rate) fill("lr", "learning_rate", "0.001");
    fill("betas", "adam_beta1", "0.9");
    fill("betas", "adam_beta2", "0.999");
    fill("eps", "adam_epsilon", "1e-8");
    fill("weight_decay", "weight_decay", is_torch_adamw ? "0.01" : "0");
    read_betas();

    if (!decoupled && settings_.number("weight_decay") != 0) {
      problems_.add(
          *file_.find("optimizer.params.adam_w_mode"),
          "false, which adds the weight decay to the gradient, is not supported yet. Remove it to use AdamW.");
    }
    if (!flag("optimizer.params.bias_correction", true)) {
      problems_.add(*file_.find("optimizer.params.bias_correction"), "false is not supported yet. Remove it.");
    }
  }

  void read_betas() {
    const Value* betas = file_.literal("optimizer.params.betas");
    if (betas == nullptr) return;
    if (betas->kind != Value::Kind::kList || betas->items.size() != 2) {
      problems_.expected(*betas, "two numbers, such as [0.9, 0.999], or \"auto\"");
      return;
    }
    for (std::size_t at = 0; at < 2; ++at) {
      const Value beta = renamed(betas->items[at], fmt::format("{}[{}]", betas->name, at));
      if (!beta.is_auto()) settings_.adopt(at == 0 ? "adam_beta1" : "adam_beta2", beta);
    }
  }

  void read_zero() {
    int stage = 0;
    if (const Value* block = file_.find("zero_optimization"); block != nullptr && block->flag() == true) stage = 1;
    if (const Value* given = file_.find("zero_optimization.stage")) {
      const Value* literal = number(given->name, whole_numbers(0, 3));
      stage = literal != nullptr ? static_cast<int>(literal->number().value_or(0)) : 2;  // Accelerate's "auto".
    }
    ZeroSettings& zero = result_.zero;
    zero.stage = stage;
    zero.optimizer_tier = read_offload("offload_optimizer", "cpu_offload", stage >= 1);
    zero.parameter_tier = read_offload("offload_param", "cpu_offload_param", stage == 3);
    if (const Value* ratio = number("zero_optimization.offload_optimizer.ratio", kShare)) {
      zero.optimizer_ratio = ratio->number().value_or(1);
    }
    const Value* group = number("zero_optimization.mics_shard_size", whole_numbers(-1, 1e6));
    if (const auto ranks = static_cast<int>(group != nullptr ? group->number().value_or(0) : 0); ranks > 0) {
      if (stage == 3) {
        zero.shard_ranks = ranks;
      } else {
        file_.add_without_effect("mics_shard_size (at this stage)");
      }
    }
  }

  Tier read_offload(const std::string& name, const std::string& old_name, bool stage_has_it) {
    const std::string path = "zero_optimization." + name;
    const std::string old_path = "zero_optimization." + old_name;
    Tier tier = flag(old_path, false) ? Tier::kHost : Tier::kDevice;
    if (const Value* device = file_.literal(path + ".device")) {
      const std::string word = lower(device->text);
      if (!is_one_of(word, "none cpu nvme")) problems_.expected(*device, "none, cpu or nvme");
      const Tier named = word == "cpu" ? Tier::kHost : word == "nvme" ? Tier::kDisk : Tier::kDevice;
      if (const Value* old = file_.literal(old_path); old != nullptr && named != tier) {
        problems_.add(*device,
                      fmt::format("this is {}, but {}. Remove that older key.", device->shown(), stated(*old)));
      }
      tier = named;
    }
    if (tier != Tier::kDevice && !stage_has_it) {
      file_.add_without_effect(fmt::format("{} (at this stage)", name));
      return Tier::kDevice;
    }

    const Value* folder = file_.literal(path + ".nvme_path");
    const bool names_folder = folder != nullptr && !folder->text.empty();
    if (tier != Tier::kDisk || settings_.given("offload_dir") != nullptr || !result_.nvme_path.empty()) {
      if (names_folder && result_.nvme_path != folder->text) file_.add_without_effect(name + ".nvme_path");
    } else if (names_folder) {
      result_.nvme_path = folder->text;
    } else {
      problems_.add(*file_.find(path), "nvme needs a folder. Add \"nvme_path\", or give --offload-dir.");
    }
    return tier;
  }

  void read_gradients() {
    if (const Value* type = file_.literal("data_types.grad_accum_dtype")) {
      Value name = *type;
      const std::string word = lower(name.text);
      if (is_one_of(word, "float32 torch.float32 float")) name.text = "fp32";
      if (is_one_of(word, "bfloat16 torch.bfloat16")) name.text = "bf16";
      if (is_one_of(word, "float16 torch.float16 half")) name.text = "fp16";
      settings_.adopt("grad_accum_dtype", name);
    }
    const Value* reduction = file_.literal("gradient_allreduce_op");
    if (reduction == nullptr || lower(reduction->text) == "mean") return;
    problems_.add(*reduction,
                  fmt::format("{} is not supported: the gradient is that of the mean loss, on any number of "
                              "ranks. Remove the key.",
                              reduction->shown()));
  }

  void read_loss_scale() {
    const bool is_fp16 = settings_.flag("fp16") ||
                         (settings_.keys().is_swift && is_one_of(settings_.text("torch_dtype"), "float16 fp16"));
    const auto is_used = [&](const std::string& name) {
      if (!is_fp16 && file_.find("fp16." + name) != nullptr) file_.add_without_effect(name);
      return is_fp16;
    };
    const auto read = [&]<class Number>(const std::string& name, const Range& range, Number& into) {
      const Value* value = is_used(name) ? number("fp16." + name, range) : nullptr;
      if (value != nullptr) into = static_cast<Number>(value->number().value_or(0));
    };
    LossScaleSettings& scale = result_.loss_scale;
    read("loss_scale", {.high = 1e18}, scale.fixed);
    read("initial_scale_power", whole_numbers(0, 64), scale.initial_power);
    read("loss_scale_window", whole_numbers(1), scale.window);
    read("hysteresis", whole_numbers(0), scale.hysteresis);
    read("min_loss_scale", {.high = 1e18, .open_low = true}, scale.minimum);
    if (is_used("consecutive_hysteresis")) scale.consecutive_hysteresis = flag("fp16.consecutive_hysteresis", false);
  }

  DeepSpeedFile file_;
  Settings& settings_;
  Problems& problems_;
  DeepSpeedSettings result_;
};

}  // namespace

DeepSpeedSettings read_deepspeed(Settings& settings, Problems& problems) {
  const Value* setting = settings.given("deepspeed");
  if (setting == nullptr) return {};
  Value root = *setting;
  std::string name = "the DeepSpeed configuration";
  try {
    if (trim(setting->text).starts_with('{')) {
      root = parse_json_document(setting->text, {setting->origin, /*has_lines=*/false}, problems);
    } else if (setting->is_scalar()) {
      const Path path = settings.input_path("deepspeed");
      // A folder that is called zero3 is somebody's output, and does not hide the preset.
      if (std::error_code ignored;
          !std::filesystem::exists(path, ignored) || std::filesystem::is_directory(path, ignored)) {
        return read_preset(*setting, problems);
      }
      name = path.string();
      root = parse_json_document(read_settings_text(settings.add_file(path)), {name}, problems);
    }
  } catch (const UserError& error) {
    problems.add(error.what());
    return {};
  }
  if (root.is_map()) return Reader(root, settings, problems).read(name);
  problems.expected(renamed(root, "deepspeed"), "a JSON object in braces");
  return {};
}

void solve_batch_triangle(const Value& train_batch_size, int ranks, Settings& settings, Problems& problems) {
  if (settings.broken(kRowsKey) || settings.broken(kAccumulationKey)) return;
  const auto total = static_cast<int64_t>(train_batch_size.number().value_or(0));
  int64_t known = ranks;
  std::vector<std::string> facts;
  for (const std::string_view key : {kRowsKey, kAccumulationKey}) {
    if (settings.given(key) == nullptr) continue;
    known *= settings.integer(key);
    facts.push_back(stated(settings.cite(key)));
  }
  const bool all_given = facts.size() == 2;
  if (all_given ? total != known : total % known != 0) {
    facts.push_back("the job has " + counted(ranks, "rank"));
    problems.add(train_batch_size,
                 fmt::format("this is {}, but must be {}{}: {}. Change one of these, or write \"auto\" here.", total,
                             all_given ? "" : "a multiple of ", known, join(facts, "; ")));
  } else if (!all_given) {
    // With neither factor given, accumulation stays 1.
    settings.adopt(settings.given(kRowsKey) == nullptr ? kRowsKey : kAccumulationKey,
                   scalar(train_batch_size.name, train_batch_size.origin, std::to_string(total / known)));
  }
}

}  // namespace shardfit::config
