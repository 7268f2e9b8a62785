// `train`, `sft`, `pt`, `rlhf` and `embed`: the commands that run a model.
#include <fmt/core.h>

#include "base/error.h"
#include "checkpoint/output_folder.h"
#include "cli/commands.h"
#include "cli/peer_hint.h"
#include "plan/buffers.h"
#include "run/inputs.h"
#include "run/run_job.h"

namespace shardfit {
namespace {

Path required_file(Arguments& arguments, std::string_view name) {
  Path file = take_text(arguments, name).value_or("");
  if (file.empty()) throw UserError(fmt::format("embed needs --{} FILE. Run `shardfit embed --help`.", name));
  return file;
}

// Nothing is trained or saved, so the batch only says how many texts the plan makes room for.
void only_compute(Job& job, const Path& vectors) {
  job.tuning = {.method = job.tuning.adapters.empty() ? Method::kFull : Method::kLora, .adapters = job.tuning.adapters};
  job.batch = {.rows_per_rank = kRowsDealtAtOnce, .epochs = 1, .shuffle = false};
  job.output = {.dir = std::filesystem::absolute(vectors).parent_path(), .save = {}};
}

}  // namespace

int train_command(const Arguments& arguments, Dialect dialect) {
  try {
    return run_job([&](const RankCounter& ranks) { return load_job(arguments, Purpose::kTrain, ranks, dialect); });
  } catch (const UserError& error) {
    throw UserError(error.what() + peer_hint(error.what(), arguments, dialect));
  }
}

int embed_command(Arguments arguments) {
  const EmbedFiles files{required_file(arguments, "input"), required_file(arguments, "output")};
  if (arguments.empty() || arguments.front().starts_with("--")) {
    throw UserError("embed takes a model first, as a folder or a Hugging Face id. Run `shardfit embed --help`.");
  }
  check_output_file(files.vectors, files.texts);
  arguments.front() = model_in_run(arguments.front());
  if (const ModelSettings base = base_of_adapter(arguments.front()); !base.name_or_path.empty()) {
    arguments.insert(arguments.begin(), {base.name_or_path, "--model_revision", base.revision, "--adapters"});
  }
  arguments.insert(arguments.begin(), {"--task_type", "embedding", "--loss_type", "infonce", "--model"});
  const auto load = [&](const RankCounter& ranks) {
    Job job = load_job(arguments, Purpose::kPlan, ranks, Dialect::kSwift);
    only_compute(job, files.vectors);
    return job;
  };
  return run_job(load, files);
}

}  // namespace shardfit
