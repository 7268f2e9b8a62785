#include "companion/interpreter.h"

#include <unistd.h>

#include "base/text.h"
#include "companion_text.h"

namespace shardfit {
namespace {

Path folder_of_program() { return std::filesystem::read_symlink("/proc/self/exe").parent_path(); }

}  // namespace

Path find_python() {
  if (const auto named = environment("SHARDFIT_PYTHON")) return *named;
  std::vector<Path> candidates;
  if (const auto torch = environment("SHARDFIT_TORCH")) {  // PREFIX/lib/python3.N/site-packages/torch
    candidates.push_back((Path(*torch) / "../../../../bin/python3").lexically_normal());
  }
  candidates.emplace_back(kBuildPython);
  candidates.push_back(folder_of_program() / "python3");
  for (const Path& python : candidates) {
    if (is_file(python)) return python;
  }
  return "python3";
}

std::vector<std::string> python_environment() {
  std::vector<std::string> folders = split_list(environment("PYTHONPATH").value_or(""), ':');
  std::erase_if(folders, [](const std::string& folder) {
    std::error_code absent;
    return std::filesystem::equivalent(folder, ".", absent);
  });
  // `pip install --target` puts the packages beside bin/, where no Python looks by itself.
  const Path target = folder_of_program().parent_path();
  if (is_file(target / "shardfit/__init__.py")) folders.push_back(target);

  std::vector<std::string> variables = {"PYTHONPATH=" + join(folders, ":")};
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with("PYTHONPATH=")) variables.emplace_back(*variable);
  }
  return variables;
}

}  // namespace shardfit
