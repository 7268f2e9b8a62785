// From a command line to a Job.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "config/job.h"

namespace shardfit {

// What the job is read for. Planning and previewing need no output folder, and accept what cannot be trained yet.
enum class Purpose { kTrain, kPlan, kPreview };

// Gives the number of ranks on all nodes, which DeepSpeed's train_batch_size depends on.
using RankCounter = std::function<int(const ResourceSettings&)>;

// `arguments` is [JOB.yaml] [key=value | --key value ...], with LLaMA-Factory's keys and defaults.
// Throws one UserError that lists every problem found.
Job load_job(const std::vector<std::string>& arguments, Purpose purpose, const RankCounter& count_ranks);

// Every key with its default and meaning, for --help.
std::string describe_keys();

}  // namespace shardfit
