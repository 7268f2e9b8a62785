#include "launch/output_folder.h"

#include <fmt/chrono.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>

#include "base/error.h"
#include "base/text.h"
#include "hub/safetensors.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;

template <class Wanted>
std::vector<Path> entries_of(const Path& folder, const Wanted& wanted) {
  std::vector<Path> found;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder, absent)) {
    if (wanted(entry.path().filename().string())) found.push_back(entry.path());
  }
  return found;
}

bool holds_weights(const std::string& name) {
  return name == kWeightsFile || name == kShardIndexFile ||
         (name.starts_with("model-0") && name.ends_with(".safetensors")) ||
         (name.starts_with("pytorch_model") && (name.ends_with(".bin") || name.ends_with(".bin.index.json")));
}

bool is_a_checkpoint(const std::string& name) { return name.starts_with("checkpoint-"); }

bool is_a_result(const std::string& name) {
  return holds_weights(name) || is_a_checkpoint(name) || name.starts_with("pytorch_model") ||
         name.starts_with("adapter_model");
}

void check_writable(const Path& folder, const std::string& subject) {
  std::error_code absent;
  Path existing = fs::absolute(folder);
  while (!fs::exists(existing, absent) && existing.has_relative_path()) existing = existing.parent_path();
  if (!fs::is_directory(existing, absent)) {
    throw UserError(
        fmt::format("{} cannot be made, because {} is a file. Choose another.", subject, existing.string()));
  }
  if (access(existing.c_str(), W_OK | X_OK) != 0) {
    throw UserError(fmt::format("{} cannot be written: {}. Choose another.", subject, system_error_text()));
  }
}

// 12 for "v12-20250101-120000". -1 for a name of another kind.
int64_t version_of(const std::string& name) {
  constexpr std::size_t kMostDigits = 15;
  if (!name.starts_with('v')) return -1;
  const std::string digits = name.substr(1, name.find_first_not_of("0123456789", 1) - 1);
  return digits.size() > kMostDigits ? -1 : parse_integer(digits).value_or(-1);
}

}  // namespace

std::vector<Path> weight_files_in(const Path& folder) { return entries_of(folder, holds_weights); }

void check_input_is_safe(const OutputSettings& output, const Path& input, std::string_view key) {
  if (output.add_version) return;
  const std::string subject = fmt::format("{}: {}", output.dir.string(), key);
  std::error_code absent;
  if (fs::equivalent(output.dir, input, absent)) {
    throw UserError(subject + " is the input model's own folder. Choose another.");
  }
  const Path real = fs::canonical(input, absent);
  if (is_a_checkpoint(real.filename()) && fs::equivalent(output.dir, real.parent_path(), absent)) {
    throw UserError(subject + " holds the input model as a checkpoint, which this run could replace. Choose another.");
  }
}

void check_output_folder(const OutputSettings& output, const Path& model_folder, std::string_view key,
                         std::string_view overwrite_key) {
  const std::string subject = fmt::format("{}: {}", output.dir.string(), key);
  check_writable(output.dir, subject);
  if (output.add_version) return;  // The run gets a new folder.

  check_input_is_safe(output, model_folder, key);
  if (const auto results = entries_of(output.dir, is_a_result); !results.empty() && !output.overwrite) {
    throw UserError(fmt::format("{} already holds a result ({}). Choose another folder, or set {}: true.", subject,
                                results.front().filename().string(), overwrite_key));
  }
}

std::optional<std::string> earlier_checkpoints(const Path& dir) {
  constexpr std::size_t kMostNamed = 5;
  std::vector<std::string> names;
  for (const Path& folder : entries_of(dir, is_a_checkpoint)) names.push_back(folder.filename());
  if (names.empty()) return std::nullopt;
  std::ranges::sort(names, {}, [](const std::string& name) { return std::pair(name.size(), name); });
  if (names.size() > kMostNamed) {
    names.erase(names.begin() + kMostNamed - 1, names.end() - 2);
    names[kMostNamed - 1] = "...";
  }
  return fmt::format(
      "{} holds checkpoints of an earlier run: {}. They stay beside this run's, unless it saves the same step, and "
      "save_total_limit does not count them. Remove them, or choose another output_dir.",
      dir.string(), join(names));
}

Path make_version_folder(const Path& dir) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  int64_t version = 0;
  for (const Path& entry : entries_of(dir, [](const std::string& name) { return version_of(name) >= 0; })) {
    version = std::max(version, version_of(entry.filename()) + 1);
  }
  for (;; ++version) {  // Another run may have started in the same second.
    Path folder = dir / fmt::format("v{}-{:%Y%m%d-%H%M%S}", version, local);
    std::error_code error;
    if (fs::create_directories(folder, error)) return folder;
    if (error)
      throw RunError(
          fmt::format("{}: cannot be made: {}. Choose another output_dir.", folder.string(), error.message()));
  }
}

void check_output_file(const Path& file, const Path& input) {
  const std::string subject = file.string() + ": the output";
  std::error_code absent;
  if (fs::equivalent(file, input, absent)) throw UserError(subject + " is the input file. Choose another.");
  if (!file.has_filename() || (fs::exists(file, absent) && !fs::is_regular_file(file, absent))) {
    throw UserError(subject + " is not a regular file. Give a name that ends in .npy or .jsonl.");
  }
  check_writable(fs::absolute(file).parent_path(), subject);
}

}  // namespace shardfit
