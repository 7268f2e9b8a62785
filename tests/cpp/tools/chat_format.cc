// chat_format MODEL_TYPE [sft] JOB...: prints as JSON the chat format that the job would save with its model, which
// must be a folder, and the remarks on its template.
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "config/load.h"
#include "templates/encoding.h"

int main(int argc, char** argv) {
  using namespace shardfit;
  try {
    if (argc < 3) throw UserError("usage: chat_format MODEL_TYPE [sft] JOB...");
    const bool swift = std::string_view(argv[2]) == "sft";
    const Job job = load_job(
        {argv + (swift ? 3 : 2), argv + argc}, Purpose::kPreview,
        [](const ResourceSettings& /*resources*/) { return 1; }, swift ? Dialect::kSwift : Dialect::kLlamaFactory);
    const Tokenizer tokenizer(job.model.name_or_path);
    const ModelFacts model{.vocabulary = tokenizer.size(), .model_type = argv[1], .name = job.model.name_or_path};
    const RowEncoder encoder(job.data, tokenizer, model, /*cutoff=*/1024);
    std::cout << nlohmann::json{{"name", encoder.format().template_name},
                                {"jinja", encoder.format().jinja},
                                {"notes", encoder.notes()},
                                {"warnings", encoder.warnings()}}
              << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
