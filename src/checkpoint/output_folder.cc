#include "checkpoint/output_folder.h"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <iterator>

#include "base/error.h"
#include "base/text.h"
#include "checkpoint/fingerprint.h"
#include "checkpoint/result_files.h"
#include "weights/safetensors.h"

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

bool is_a_checkpoint(const std::string& name) { return step_of_checkpoint(name).has_value(); }

bool is_a_result(const std::string& name) {
  return holds_weights(name) || name.starts_with("pytorch_model") || name.starts_with("adapter_model") ||
         name == kWholeResult;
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
  // The input may be a checkpoint by its own name, through a link, or by lying inside one.
  for (Path path : {fs::absolute(input).lexically_normal(), fs::canonical(input, absent)}) {
    for (; path.has_relative_path(); path = path.parent_path()) {
      if (!is_a_checkpoint(path.filename()) || !fs::equivalent(output.dir, path.parent_path(), absent)) continue;
      throw UserError(subject +
                      " holds the input model as a checkpoint, which this run could replace. Choose another.");
    }
  }
}

void check_output_folder(const OutputSettings& output, const Path& model_folder, std::string_view key,
                         std::string_view overwrite_key) {
  const std::string subject = fmt::format("{}: {}", output.dir.string(), key);
  check_writable(output.dir, subject);
  if (output.add_version) return;  // The run gets a new folder.

  check_input_is_safe(output, model_folder, key);
  if (is_file(output.dir / kManifestFile)) {
    throw UserError(subject + " is a checkpoint, which a result would ruin. Choose another folder.");
  }
  std::vector<Path> results = entries_of(output.dir, is_a_result);
  if (results.empty()) results = checkpoints_in(output.dir);
  if (!results.empty() && !output.overwrite) {
    throw UserError(fmt::format("{} already holds a result ({}). Choose another folder, or set {}: true.", subject,
                                results.front().filename().string(), overwrite_key));
  }
}

void check_way_is_clear(const PreparedJob& prepared, const FileNames& logs, bool may_move, std::string_view key,
                        std::string_view overwrite_key) {
  const Job& job = prepared.job;
  const Path& dir = job.output.dir;
  const OwnFiles own(dir);
  FileNames result;
  for (const SideFile& file : prepared.side_files) result.push_back(file.name);
  if (job.output.result_in_checkpoint) result.clear();
  FileNames foreign = displaced_by_result(own, result);
  std::ranges::copy(own.in_the_way_of(logs), std::back_inserter(foreign));

  std::set<Path> inputs = input_files(prepared);
  inputs.insert(job.files.begin(), job.files.end());
  for (const FileNames& names : {foreign, logs, own.names(OwnFiles::Part::kCard)}) {
    for (const std::string& name : names) {
      // The name itself, and not a file of the model that a link by that name leads to.
      std::error_code absent;
      const auto is_it = [&](const Path& input) {
        return fs::equivalent(input, dir / name, absent) &&
               (!fs::is_symlink(dir / name, absent) || fs::equivalent(fs::absolute(input).parent_path(), dir, absent));
      };
      if (std::ranges::none_of(inputs, is_it)) continue;
      throw UserError(
          fmt::format("{}: the job reads this file, and would put one of its own in its place. Move it, or "
                      "choose another {}.",
                      (dir / name).string(), key));
    }
  }
  if (foreign.empty() || may_move) return;
  throw UserError(fmt::format(
      "{}: {} holds {}, which shardfit would replace but has no record of writing. Choose another folder, or "
      "set {}: true, which moves such files to {}/.",
      dir.string(), key, first_few(foreign, 5), overwrite_key, kSetAsideFolder));
}

bool holds_result(const Path& folder) { return !entries_of(folder, is_a_result).empty(); }

std::optional<int64_t> step_of_checkpoint(const Path& folder) {
  constexpr std::string_view kPrefix = "checkpoint-";
  const std::string name = folder.filename();
  if (!name.starts_with(kPrefix)) return std::nullopt;
  const std::optional<int64_t> step = parse_integer(std::string_view(name).substr(kPrefix.size()));
  return step >= 0 && name.ends_with(fmt::format("-{}", step.value_or(0))) ? step : std::nullopt;
}

std::vector<Path> checkpoints_in(const Path& dir) {
  const auto is_saved = [](const std::string& name) {
    return is_a_result(name) || name == "trainer_state.json" || name == "shardfit";
  };
  std::vector<Path> folders = entries_of(dir, is_a_checkpoint);
  std::erase_if(folders, [&](const Path& folder) { return entries_of(folder, is_saved).empty(); });
  std::ranges::sort(folders, std::greater(), step_of_checkpoint);
  return folders;
}

std::vector<Path> version_folders_in(const Path& dir) {
  std::vector<Path> folders = entries_of(dir, [](const std::string& name) { return version_of(name) >= 0; });
  std::ranges::sort(folders, std::greater(), [](const Path& folder) { return version_of(folder.filename()); });
  return folders;
}

void sync_path(const Path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) throw RunError(fmt::format("{}: cannot be opened: {}.", path.string(), system_error_text()));
  File(descriptor, path).sync();
}

void sync_tree(const Path& folder) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) sync_path(entry.path());
  sync_path(folder);
}

Path make_version_folder(const Path& dir) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  const std::vector<Path> earlier = version_folders_in(dir);
  // Another run may have started in the same second.
  for (int64_t version = earlier.empty() ? 0 : version_of(earlier.front().filename()) + 1;; ++version) {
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
