#include "config/trainer.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/redaction.h"
#include "base/text.h"
#include "config/publishing.h"
#include "config/schedule_parameters.h"

namespace shardfit::config {
namespace {

ScheduleSettings read_trainer_schedule(Settings& settings, Problems& problems) {
  ScheduleSettings schedule;
  schedule.type = settings.text("lr_scheduler_type");
  if (settings.broken("lr_scheduler_type")) return schedule;
  if (schedule.type == "reduce_lr_on_plateau" && settings.text("eval_strategy") == "no" &&
      !settings.broken("eval_strategy")) {
    settings.refuse(
        "lr_scheduler_type",
        "reduce_lr_on_plateau follows the evaluation loss. Set eval_strategy, and give rows to evaluate on.");
  }
  const Value parameters = settings.map("lr_scheduler_kwargs", R"(a map of parameters, such as {"num_cycles": 2})");
  if (settings.broken("lr_scheduler_kwargs")) return schedule;
  const double peak = settings.broken("learning_rate") ? HUGE_VAL : settings.number("learning_rate");
  read_schedule_parameters(parameters, peak, schedule, problems);
  return schedule;
}

void read_warmup(Settings& settings, ScheduleSettings& schedule, Problems& problems) {
  const double steps = share_or_count(settings, "warmup_steps");
  schedule.warmup_steps = static_cast<int64_t>(steps);
  schedule.warmup_ratio = steps > 0 && steps < 1 ? steps : settings.number("warmup_ratio");
  if ((steps > 0 || schedule.warmup_ratio > 0) && is_one_of(schedule.type, "constant reduce_lr_on_plateau")) {
    const Value unused = settings.cite(steps > 0 ? "warmup_steps" : "warmup_ratio");
    problems.warnings.push_back(
        fmt::format("{}: {} is not used, because the schedule {} has no warm-up. constant_with_warmup has.",
                    unused.origin, unused.name, schedule.type));
  }
}

Cadence read_cadence(Settings& settings, std::string_view strategy_key, std::string_view steps_key) {
  const std::string strategy = settings.text(strategy_key);
  if (strategy != "steps") return {.unit = strategy == "epoch" ? Cadence::Unit::kEpoch : Cadence::Unit::kNever};
  const double steps = share_or_count(settings, steps_key);
  // The Trainer takes -1 for a share of all steps, whose one multiple in a run is the last step.
  if (steps != 0) return {.unit = Cadence::Unit::kSteps, .steps = steps > 0 ? steps : std::nextafter(1.0, 0.0)};
  if (steps_key != "save_steps") {
    settings.refuse(steps_key, fmt::format("0 is no interval. Raise it, or write `{}: no`.", strategy_key));
  }
  return {};
}

}  // namespace

double share_or_count(Settings& settings, std::string_view key) {
  const double value = settings.number(key);
  if (value > 1 && value != std::floor(value)) {
    settings.refuse(key, fmt::format("expected a whole number, or a share below 1, but found {}.", value));
  }
  return settings.number(key);
}

std::vector<double> read_chances(Settings& settings, std::string_view key, std::size_t datasets) {
  std::vector<double> chances;
  double sum = 0;
  for (const std::string& item : settings.list(key)) {
    const Value value = scalar("", "", item);
    if (!kShare.holds(value))
      settings.refuse(key, fmt::format("expected numbers from 0 to 1, but found {}.", value.shown()));
    chances.push_back(value.number().value_or(0));
    sum += chances.back();
  }
  if (chances.empty() || settings.broken("dataset")) return chances;
  if (chances.size() != datasets && datasets != 0) {
    settings.refuse(key, fmt::format("this has {} for {}. Give one for each.", counted(std::ssize(chances), "number"),
                                     counted(static_cast<int64_t>(datasets), "data set")));
  } else if (std::abs(sum - 1) > 1e-6) {
    settings.refuse(key, fmt::format("these add up to {:g}. Make them add up to 1.", sum));
  }
  return chances;
}

void read_custom_template(Settings& settings, DataSettings& data) {
  constexpr std::string_view kKeys[] = {"template_user", "template_assistant", "template_system", "template_prefix",
                                        "template_stop"};
  if (std::ranges::none_of(kKeys, [&](std::string_view key) { return settings.given(key) != nullptr; })) return;
  for (const std::string_view key : {"template_user", "template_assistant", "template_system"}) {
    if (settings.text(key).find("{x}") != std::string::npos) continue;
    settings.refuse(
        key, fmt::format("{}. Write its text in quotes, with {{x}} where the message goes.",
                         settings.given(key) == nullptr ? "a template of your own needs this key" : "this has no {x}"));
  }
  data.custom_template = CustomTemplate{.system = settings.text("template_system"),
                                        .user = settings.text("template_user"),
                                        .assistant = settings.text("template_assistant"),
                                        .prefix = settings.text("template_prefix"),
                                        .stop = settings.text("template_stop")};
  settings.set_aside("template");
  data.template_name.clear();
}

std::vector<Path> read_paths(const Settings& settings, std::string_view key) {
  std::vector<Path> paths;
  for (const std::string& written : settings.list(key)) paths.push_back(settings.locate(written));
  return paths;
}

DType read_precision(Settings& settings) {
  if (settings.flag("fp16") && settings.flag("bf16")) {
    settings.refuse("fp16", fmt::format("this is true, and {}. Switch one off.", stated(settings.cite("bf16"))));
  }
  return settings.flag("bf16") ? DType::kBFloat16 : settings.flag("fp16") ? DType::kFloat16 : DType::kFloat32;
}

bool read_resources(Settings& settings, Purpose purpose, ResourceSettings& resources) {
  for (const std::string_view key : {"gpus", "nodes"}) {
    if (purpose == Purpose::kPlan || settings.given(key) == nullptr) continue;
    settings.refuse(key, "this describes hardware for `shardfit plan` only. Use --nproc and --device-memory.");
  }
  if (settings.integer("nodes") > 1 && settings.given("gpus") == nullptr) {
    settings.refuse("nodes", "this needs --gpus as well, such as --gpus 8xH200.");
  }
  resources.gpus = settings.text("gpus");
  resources.nodes = static_cast<int>(settings.integer("nodes"));
  if (settings.given("nproc") != nullptr) resources.nproc = static_cast<int>(settings.integer("nproc"));

  const std::string device = settings.text("device");
  if (!device.empty()) resources.device = device == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda;
  for (const std::string_view key : {"use_cpu", "no_cuda"}) {
    if (!settings.flag(key)) continue;
    resources.device = DeviceKind::kCpu;
    if (device == "cuda")
      settings.refuse("device", fmt::format("this is cuda, but {}. Remove one.", stated(settings.cite(key))));
  }

  for (const std::string& size : settings.list("device_memory")) {
    resources.device_memory.push_back(parse_bytes(size).value_or(Bytes{}));
  }
  if (const auto sizes = std::ssize(resources.device_memory); sizes > 1 && resources.nproc.value_or(sizes) != sizes) {
    settings.refuse("device_memory", fmt::format("there are {} sizes, but {}. Give one size, or one for each rank.",
                                                 sizes, stated(settings.cite("nproc"))));
  }
  for (const std::string& size : settings.list("host_memory")) resources.host_memory = parse_bytes(size);

  resources.offload_dir = settings.path("offload_dir");
  resources.exact_placement = settings.text("placement") == "exact";
  constexpr int64_t kForever = 1'000'000'000;  // Seconds that still fit a clock's 64 bits of nanoseconds.
  resources.timeout_seconds = std::min(settings.integer("ddp_timeout"), kForever);
  resources.silence_seconds = settings.integer("silence_timeout");
  resources.max_restarts = static_cast<int>(settings.integer("max_restarts"));

  constexpr std::string_view kKeys[] = {"gpus",    "nodes",   "nproc",         "device",
                                        "use_cpu", "no_cuda", "device_memory", "host_memory"};
  return std::ranges::none_of(kKeys, [&](std::string_view key) { return settings.broken(key); });
}

BatchSettings read_batch(Settings& settings) {
  if (settings.number("num_train_epochs") == 0 && settings.integer("max_steps") <= 0 && !settings.broken("max_steps")) {
    settings.refuse("num_train_epochs", "0 leaves nothing to train. Raise it, or set max_steps.");
  }
  constexpr int64_t kMostEpochs = 1'000'000;  // Beside max_steps, a larger number only stands for "no limit".
  if (settings.number("num_train_epochs") > kMostEpochs && settings.integer("max_steps") <= 0) {
    settings.refuse("num_train_epochs",
                    fmt::format("the most is {}. Lower it, or end the run with max_steps.", with_commas(kMostEpochs)));
  }
  return {.rows_per_rank = settings.integer("per_device_train_batch_size"),
          .accumulation = settings.integer("gradient_accumulation_steps"),
          .epochs = std::min<double>(settings.number("num_train_epochs"), kMostEpochs),
          .max_steps = std::max<int64_t>(0, settings.integer("max_steps")),
          .drop_last = settings.flag("dataloader_drop_last"),
          .shuffle_seed = settings.integer("data_seed")};
}

OptimizerSettings read_optimizer(const Settings& settings, bool from_deepspeed) {
  return {.learning_rate = settings.number("learning_rate"),
          .beta1 = settings.number("adam_beta1"),
          .beta2 = settings.number("adam_beta2"),
          .epsilon = settings.number("adam_epsilon"),
          .weight_decay = settings.number("weight_decay"),
          .decay_everything = from_deepspeed,
          .max_grad_norm = settings.number("max_grad_norm"),
          .narrow_moments = settings.text("optim").ends_with("8bit")};
}

ScheduleSettings read_schedule(Settings& settings, const std::optional<ScheduleSettings>& from_deepspeed,
                               Problems& problems) {
  ScheduleSettings schedule = from_deepspeed ? *from_deepspeed : read_trainer_schedule(settings, problems);
  read_warmup(settings, schedule, problems);
  return schedule;
}

OutputSettings read_output(Settings& settings, Problems& problems) {
  const std::string_view usual_interval = settings.keys().is_swift ? "save_steps" : "logging_steps";
  OutputSettings output;
  output.dir = settings.path("output_dir");
  output.overwrite = settings.flag("overwrite_output_dir");
  output.log = read_cadence(settings, "logging_strategy", "logging_steps");
  output.log_first_step = settings.flag("logging_first_step");
  output.evaluate =
      read_cadence(settings, "eval_strategy", settings.number("eval_steps") != 0 ? "eval_steps" : usual_interval);
  output.evaluate_at_end = settings.flag("do_eval") || settings.text("eval_strategy") != "no";
  output.evaluate_at_start = settings.flag("eval_on_start");
  output.evaluation_delay = settings.number("eval_delay");
  output.save_best = settings.text("save_strategy") == "best";
  output.save = read_cadence(settings, "save_strategy", "save_steps");
  output.save_total_limit = std::max<int64_t>(0, settings.integer("save_total_limit"));
  output.save_only_model = settings.flag("save_only_model");
  output.run_name = redacted(settings.text("run_name"));
  output.trace_file = settings.path("trace");

  read_trackers(settings, output, problems);
  if (!output.tensorboard) settings.set_aside("logging_dir");
  output.logging_dir = settings.path("logging_dir");
  // ms-swift draws whatever it has written for TensorBoard.
  output.plot_loss = settings.keys().is_swift ? output.tensorboard : settings.flag("plot_loss");
  return output;
}

}  // namespace shardfit::config
