#include "run/upload.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "checkpoint/manifest.h"
#include "checkpoint/own_files.h"
#include "companion/companion.h"
#include "report/job_summary.h"
#include "report/run_log.h"

namespace shardfit {
namespace {

constexpr std::string_view kModelScopeMark = "ms::";

bool is_for_modelscope(const Job& job) { return job.output.upload.repository.starts_with(kModelScopeMark); }
const char* upload_service(const Job& job) { return is_for_modelscope(job) ? "modelscope_upload" : "upload"; }

Json target_of(const Job& job) {
  const Secret& token = is_for_modelscope(job) ? job.model.modelscope_token : job.model.hugging_face_token;
  return {{"repository", job.output.upload.repository.substr(is_for_modelscope(job) ? kModelScopeMark.size() : 0)},
          {"revision", job.output.upload.revision},
          {"token", token.empty() ? Json() : Json(token.reveal())}};
}

Json prepare_repository(Companion& python, const Job& job) {
  Json target = target_of(job);
  target["private"] = job.output.upload.is_private;
  return python.call("prepare", target);
}

// An upload removes the earlier weights, without which an adapter on them is of no use.
void check_spares_base(const Job& job, const std::string& repository) {
  const bool is_base =
      lower(hub_id(job.model).value_or("")) == lower(repository) && job.model.revision == job.output.upload.revision;
  if (!is_base || job.tuning.method != Method::kLora) return;
  throw UserError(fmt::format(
      "{}: the adapter would replace the model that it is trained on. Give another hub_model_id or hub_revision.",
      repository));
}

FileNames files_of_result(const Job& job, const Path& folder) {
  const OwnFiles own(folder);
  FileNames names = own.names(OwnFiles::Part::kModel);  // In a checkpoint, these are all of its files.
  if (std::ranges::count(names, "README.md") == 0) names.emplace_back("README.md");
  const FileNames logs = run_file_names(job.output);
  std::erase_if(names, [&](const std::string& name) {
    return !own.owns(name) || *Path(name).begin() == kStateFolder || std::ranges::count(logs, name) > 0;
  });
  return names;
}

}  // namespace

void prepare_upload(const Job& job) {
  if (job.output.upload.repository.empty()) return;
  Companion python(upload_service(job));
  const std::string repository = prepare_repository(python, job);
  check_spares_base(job, repository);
  log_note(fmt::format("the result will be uploaded to {} on {}{}.", repository,
                       is_for_modelscope(job) ? "ModelScope" : "Hugging Face",
                       job.output.upload.is_private ? ", which is private" : ""));
}

void upload_result(const Job& job, const Path& folder) {
  if (job.output.upload.repository.empty()) return;
  const FileNames names = files_of_result(job, folder);
  try {
    Companion python(upload_service(job));
    Json request = target_of(job);
    request.update({{"repository", prepare_repository(python, job)},  // It may have been made public since.
                    {"folder", folder.string()},
                    {"files", names},
                    {"show_progress", stderr_is_terminal()}});
    log_line("Uploaded the result: " + python.call("send", request).get<std::string>());
  } catch (const std::runtime_error& error) {
    throw RunError(fmt::format("{} The result is safe in {}. Upload it later with `{} upload`; its files are {}.",
                               error.what(), folder.string(), is_for_modelscope(job) ? "modelscope" : "hf",
                               join(names)));
  }
}

}  // namespace shardfit
