// LLaMA-Factory's keys to a Job, and the checks that involve more than one key.
#include "config/load.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "config/deepspeed.h"
#include "config/document.h"
#include "config/schedule_parameters.h"
#include "config/settings.h"

namespace shardfit {
namespace {

using config::Problems;
using config::Settings;
using config::Value;

void require(Settings& settings, std::string_view key, std::string_view remedy) {
  if (settings.given(key) == nullptr) settings.refuse(key, fmt::format("this key is missing. {}", remedy));
}

// Below 1 a share of something, otherwise a count.
double share_or_count(Settings& settings, std::string_view key) {
  const double value = settings.number(key);
  if (value > 1 && value != std::floor(value)) {
    settings.refuse(key, fmt::format("expected a whole number, or a share below 1, but found {}.", value));
  }
  return settings.number(key);
}

void check_task(Settings& settings, Purpose purpose) {
  require(settings, "model_name_or_path", "Give a model folder or a Hugging Face id.");
  if (purpose != Purpose::kPlan) require(settings, "dataset", "Give a name from dataset_info.json.");
  if (purpose == Purpose::kTrain) {
    require(settings, "output_dir", "Give a folder for the model and the logs.");
    if (!settings.flag("do_train")) settings.refuse("do_train", "this must be true to train. Write `do_train: true`.");
  }

  const Value method = settings.cite("finetuning_type");
  if (!config::is_one_of(method.text, "full lora freeze oft")) {
    settings.refuse("finetuning_type",
                    fmt::format("there is no method {}. Write `finetuning_type: full`.", method.shown()));
  } else if (method.text != "full" && purpose != Purpose::kPreview) {  // The rows are the same for all methods.
    const char* why = settings.given("finetuning_type") == nullptr ? ", LLaMA-Factory's default," : "";
    settings.refuse("finetuning_type",
                    fmt::format("{}{} is not supported yet. Write `finetuning_type: full`.", method.text, why));
  }
}

DType read_precision(Settings& settings, Purpose purpose) {
  if (settings.flag("fp16") && settings.flag("bf16")) {
    settings.refuse("fp16", fmt::format("this is true, and {}. Switch one off.", stated(settings.cite("bf16"))));
  } else if (settings.flag("fp16") && purpose == Purpose::kTrain) {
    settings.refuse("fp16", "training in fp16 is not supported yet. Switch it off, and use bf16 or else fp32.");
  }
  return settings.flag("bf16") ? DType::kBFloat16 : settings.flag("fp16") ? DType::kFloat16 : DType::kFloat32;
}

// Returns whether all of it is valid.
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
  resources.recompute = !settings.flag("disable_gradient_checkpointing") || settings.flag("gradient_checkpointing");
  constexpr int64_t kForever = 1'000'000'000;  // Seconds that still fit a clock's 64 bits of nanoseconds.
  resources.timeout_seconds = std::min(settings.integer("ddp_timeout"), kForever);

  constexpr std::string_view kKeys[] = {"gpus",    "nodes",   "nproc",         "device",
                                        "use_cpu", "no_cuda", "device_memory", "host_memory"};
  return std::ranges::none_of(kKeys, [&](std::string_view key) { return settings.broken(key); });
}

ModelSettings read_model(const Settings& settings) {
  return {.name_or_path = settings.input_path("model_name_or_path").string(),
          .revision = settings.text("model_revision"),
          .cache_dir = settings.path("cache_dir")};
}

DataSettings read_data(Settings& settings) {
  DataSettings data;
  data.dir = settings.input_path("dataset_dir");
  data.datasets = settings.list("dataset");
  data.template_name = settings.text("template");
  if (const Value* system = settings.given("default_system")) data.default_system = system->text;
  data.cutoff_len = settings.integer("cutoff_len");
  if (settings.given("max_samples") != nullptr) data.max_samples = settings.integer("max_samples");
  data.val_size = share_or_count(settings, "val_size");
  data.split_seed = settings.integer("seed");
  return data;
}

BatchSettings read_batch(Settings& settings) {
  if (settings.number("num_train_epochs") == 0 && settings.integer("max_steps") <= 0 && !settings.broken("max_steps")) {
    settings.refuse("num_train_epochs", "0 leaves nothing to train. Raise it, or set max_steps.");
  }
  return {.rows_per_rank = settings.integer("per_device_train_batch_size"),
          .accumulation = settings.integer("gradient_accumulation_steps"),
          .epochs = settings.number("num_train_epochs"),
          .max_steps = std::max<int64_t>(0, settings.integer("max_steps")),
          .drop_last = settings.flag("dataloader_drop_last"),
          .shuffle_seed = settings.integer(settings.given("data_seed") != nullptr ? "data_seed" : "seed")};
}

OptimizerSettings read_optimizer(const Settings& settings, bool from_deepspeed) {
  return {.learning_rate = settings.number("learning_rate"),
          .beta1 = settings.number("adam_beta1"),
          .beta2 = settings.number("adam_beta2"),
          .epsilon = settings.number("adam_epsilon"),
          .weight_decay = settings.number("weight_decay"),
          .decay_everything = from_deepspeed,
          .max_grad_norm = settings.number("max_grad_norm")};
}

ScheduleSettings read_trainer_schedule(Settings& settings, Problems& problems) {
  ScheduleSettings schedule;
  schedule.type = settings.text("lr_scheduler_type");
  if (settings.broken("lr_scheduler_type")) return schedule;
  if (schedule.type == "reduce_lr_on_plateau" && settings.text("eval_strategy") == "no" &&
      !settings.broken("eval_strategy")) {
    settings.refuse("lr_scheduler_type",
                    "reduce_lr_on_plateau follows the evaluation loss. Set eval_strategy and val_size.");
  }
  Value parameters = settings.cite("lr_scheduler_kwargs");
  if (trim(parameters.text).starts_with('{')) {
    try {
      const Value parsed = parse_yaml_document(parameters.text, {parameters.origin, /*has_lines=*/false}, problems);
      parameters = {.kind = parsed.kind, .name = parameters.name, .origin = parameters.origin, .items = parsed.items};
    } catch (const UserError&) {
      problems.expected(parameters, R"(a map of parameters, such as {"num_cycles": 2})");
      return schedule;
    }
  }
  const double peak = settings.broken("learning_rate") ? HUGE_VAL : settings.number("learning_rate");
  read_schedule_parameters(parameters, peak, schedule, problems);
  return schedule;
}

void read_warmup(Settings& settings, Job& job) {
  const double steps = share_or_count(settings, "warmup_steps");
  job.schedule.warmup_steps = static_cast<int64_t>(steps);
  job.schedule.warmup_ratio = steps > 0 && steps < 1 ? steps : settings.number("warmup_ratio");
  if ((steps > 0 || job.schedule.warmup_ratio > 0) &&
      config::is_one_of(job.schedule.type, "constant reduce_lr_on_plateau")) {
    const Value unused = settings.cite(steps > 0 ? "warmup_steps" : "warmup_ratio");
    job.warnings.push_back(
        fmt::format("{}: {} is not used, because the schedule {} has no warm-up. constant_with_warmup has.",
                    unused.origin, unused.name, job.schedule.type));
  }
}

Cadence read_cadence(Settings& settings, std::string_view strategy_key, std::string_view steps_key) {
  const std::string strategy = settings.text(strategy_key);
  if (strategy != "steps") return {.unit = strategy == "epoch" ? Cadence::Unit::kEpoch : Cadence::Unit::kNever};
  const double steps = share_or_count(settings, steps_key);
  if (steps > 0) return {.unit = Cadence::Unit::kSteps, .steps = steps};
  if (steps_key != "save_steps") {
    settings.refuse(steps_key, fmt::format("0 is no interval. Raise it, or write `{}: no`.", strategy_key));
  }
  return {};
}

OutputSettings read_output(Settings& settings) {
  OutputSettings output;
  output.dir = settings.path("output_dir");
  output.overwrite = settings.flag("overwrite_output_dir");
  output.log = read_cadence(settings, "logging_strategy", "logging_steps");
  output.log_first_step = settings.flag("logging_first_step");
  output.evaluate =
      read_cadence(settings, "eval_strategy", settings.number("eval_steps") > 0 ? "eval_steps" : "logging_steps");
  output.evaluate_at_end = settings.flag("do_eval") || settings.text("eval_strategy") != "no";
  output.save = read_cadence(settings, "save_strategy", "save_steps");
  output.save_total_limit = std::max<int64_t>(0, settings.integer("save_total_limit"));
  output.save_only_model = settings.flag("save_only_model");

  if (output.evaluate_at_end && settings.number("val_size") == 0 && !settings.broken("val_size")) {
    settings.refuse(settings.text("eval_strategy") != "no" ? "eval_strategy" : "do_eval",
                    "there are no rows to evaluate on. Add val_size, such as `val_size: 0.1`, or remove this key.");
  }
  return output;
}

void warn_of_unwritten_output(const Settings& settings, std::vector<std::string>& warnings) {
  if (settings.flag("plot_loss")) {
    warnings.push_back(fmt::format("{}: plot_loss: no plot is drawn yet. The losses are in trainer_log.jsonl.",
                                   settings.cite("plot_loss").origin));
  }
  std::vector<std::string> loggers = settings.list("report_to");
  std::erase_if(loggers, [](const std::string& name) { return lower(name) == "none"; });
  if (!loggers.empty()) {
    warnings.push_back(fmt::format("{}: report_to: nothing is written to {} yet. The losses are in trainer_log.jsonl.",
                                   settings.cite("report_to").origin, config::printable(join(loggers))));
  }
}

}  // namespace

Job load_job(const std::vector<std::string>& arguments, Purpose purpose, const RankCounter& count_ranks) {
  Problems problems;
  Settings settings(config::parse_command_line(arguments, problems), problems);
  config::DeepSpeedSettings deepspeed = read_deepspeed(settings, problems);
  check_task(settings, purpose);

  Job job;
  job.notes = std::move(deepspeed.notes);
  job.warnings = std::move(deepspeed.warnings);
  job.zero = deepspeed.zero;
  job.compute = read_precision(settings, purpose);
  job.seed = settings.integer("seed");

  const bool has_resources = read_resources(settings, purpose, job.resources);
  if (job.resources.offload_dir.empty()) job.resources.offload_dir = deepspeed.nvme_path;
  // A preview has no steps, and must work on a machine with other ranks than the job's.
  if (deepspeed.train_batch_size && has_resources && purpose != Purpose::kPreview) {
    int ranks = 0;
    try {
      ranks = count_ranks(job.resources);
    } catch (const UserError& error) {
      problems.add(error.what());
    }
    if (ranks > 0) solve_batch_triangle(*deepspeed.train_batch_size, ranks, settings, problems);
  }

  job.model = read_model(settings);
  job.data = read_data(settings);
  job.batch = read_batch(settings);
  job.optimizer = read_optimizer(settings, deepspeed.has_optimizer);
  job.schedule = deepspeed.schedule ? *deepspeed.schedule : read_trainer_schedule(settings, problems);
  read_warmup(settings, job);
  job.output = read_output(settings);
  problems.throw_if_any();

  job.origins = settings.origins();
  if (!settings.without_effect().empty()) {
    job.notes.insert(job.notes.begin(), fmt::format("These keys have no effect: {}.", join(settings.without_effect())));
  }
  warn_of_unwritten_output(settings, job.warnings);
  return job;
}

}  // namespace shardfit
