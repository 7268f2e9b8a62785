// consumer JOB.yaml: prints the size of the job's model, and trains it.
#include <iostream>

#include "arch/model_spec.h"
#include "cli/commands.h"
#include "config/load.h"

int main(int argc, char** argv) {
  const shardfit::Arguments arguments(argv + 1, argv + argc);
  const shardfit::Job job = shardfit::load_job(arguments, shardfit::Purpose::kPlan, [](const auto&) { return 1; });
  std::cout << shardfit::read_model_spec(shardfit::Path(job.model.name_or_path) / "config.json").parameters() << '\n';
  return shardfit::train_command(arguments, shardfit::Dialect::kLlamaFactory);
}
