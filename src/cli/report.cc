#include <fmt/core.h>

#include "base/error.h"
#include "base/text.h"
#include "checkpoint/own_files.h"
#include "cli/commands.h"
#include "report/report_page.h"
#include "run/inputs.h"

namespace shardfit {

int report_command(Arguments arguments) {
  const std::optional<std::string> output = take_text(arguments, "output");
  // The ending keeps a slip from replacing a log or a job file.
  if (output && !lower(*output).ends_with(".html")) {
    throw UserError(fmt::format("--output is {}. Give a file name that ends in .html.", in_quotes(*output)));
  }
  if (arguments.empty()) throw UserError("give a run's folder or a trainer_state.json: shardfit report RUN...");
  std::vector<RunFiles> runs;
  for (const std::string& argument : arguments) {
    if (argument.starts_with("--")) {
      throw UserError(fmt::format("report has no option {}. Its only one is --output.", in_quotes(argument)));
    }
    runs.push_back(find_run(argument));
  }
  const Path file = output ? Path(*output) : runs.front().folder / "report.html";
  const std::string page = report_page(runs);
  try {
    if (output) {
      write_file(file, page);
    } else {
      OwnFiles(runs.front().folder).write(file.filename(), page, OwnFiles::Part::kResults);
    }
  } catch (const RunError& error) {
    throw RunError(fmt::format("{} Name another place with --output.", error.what()));
  }
  print_result(file.string() + "\n");
  return kExitDone;
}

}  // namespace shardfit
