#include "launch/torch_package.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

// Sorted by name. Empty if the folder cannot be read.
std::vector<Path> entries_of(const Path& folder) {
  std::vector<Path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    entries.push_back(entry->path());
  }
  std::ranges::sort(entries);
  return entries;
}

std::vector<std::string> lines_of(const Path& file) {
  try {
    return split_list(read_file(file, mib(1)), '\n');
  } catch (const UserError&) {
    return {};  // Python skips what it cannot read, too.
  }
}

// From a line such as `home = /usr/bin` or `cuda: Optional[str] = '13.0'`. Empty if there is none.
std::string value_of(const std::vector<std::string>& lines, std::string_view name) {
  for (const std::string_view line : lines) {
    const std::size_t equals = line.find('=');
    if (equals == std::string_view::npos || line.substr(0, line.find_first_of(" :=")) != name) continue;
    const std::string_view value = trim(line.substr(equals + 1));
    const bool quoted = value.size() >= 2 && (value.front() == '\'' || value.front() == '"');
    return std::string(quoted ? value.substr(1, value.size() - 2) : value);
  }
  return "";
}

void add_site(const Path& site, std::vector<Path>& folders) {
  folders.push_back(site);
  for (const Path& file : entries_of(site)) {
    if (file.extension() != ".pth") continue;
    for (const std::string& line : lines_of(file)) {
      if (!line.starts_with('#') && !line.starts_with("import ")) folders.push_back(site / line);
    }
  }
}

void add_prefix(const Path& prefix, std::vector<Path>& folders) {
  for (const char* lib : {"lib", "lib64"}) {
    for (const Path& python : entries_of(prefix / lib)) {
      if (!python.filename().string().starts_with("python3")) continue;
      for (const char* site : {"site-packages", "dist-packages"}) add_site(python / site, folders);
    }
  }
}

// Empty if it suits.
std::string fault_of(const Path& torch, const TorchBuild& need) {
  const std::vector<std::string> lines = lines_of(torch / "version.py");
  const std::string version = value_of(lines, "__version__");
  if (!version.starts_with(need.release + ".")) return "is version " + in_quotes(version);
  if (!is_file(torch / "lib/libtorch_cpu.so")) return "has no lib/libtorch_cpu.so";
  const std::string cuda = value_of(lines, "cuda");
  if (need.cuda_major == 0 || cuda.starts_with(fmt::format("{}.", need.cuda_major))) return "";
  return cuda.empty() || cuda == "None" ? "has no CUDA" : "is built for CUDA " + cuda;
}

}  // namespace

std::vector<Path> package_folders(const Path& prefix) {
  std::vector<Path> folders;
  for (const std::string& folder : split_list(environment("PYTHONPATH").value_or(""), ':'))
    folders.emplace_back(folder);
  add_site(prefix, folders);  // As `pip install --target` leaves it.
  add_prefix(prefix, folders);

  const std::vector<std::string> venv = lines_of(prefix / "pyvenv.cfg");
  if (!venv.empty() && lower(value_of(venv, "include-system-site-packages")) != "true") return folders;
  if (const auto home = environment("HOME")) add_prefix(Path(*home) / ".local", folders);
  const Path base = venv.empty() ? Path("/usr") : Path(value_of(venv, "home")).parent_path();
  add_prefix(base / "local", folders);
  add_prefix(base, folders);
  return folders;
}

Path choose_torch(const std::vector<Path>& candidates, const TorchBuild& need) {
  std::vector<std::string> faults;
  for (const Path& torch : candidates) {
    if (!is_file(torch / "version.py")) continue;
    const std::string fault = fault_of(torch, need);
    if (fault.empty()) return torch;
    std::error_code ignored;
    const std::string sentence = fmt::format("{} {}", weakly_canonical(torch, ignored).string(), fault);
    if (std::ranges::count(faults, sentence) == 0) faults.push_back(sentence);
  }
  throw UserError(fmt::format(
      "this build of shardfit needs torch {0}{1}, but {2}. Run `pip install 'torch=={0}.*'` where shardfit is "
      "installed, or set SHARDFIT_TORCH to the folder of such a torch package.{3}",
      need.release, need.cuda_major > 0 ? fmt::format(" for CUDA {}", need.cuda_major) : "",
      faults.empty() ? "found no torch" : join(faults, ", and "),
      need.cuda_major > 0 ? " For another CUDA, build shardfit against that torch: see docs/install.md." : ""));
}

}  // namespace shardfit
