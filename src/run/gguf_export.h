// A merged model once more as one GGUF file, with a Modelfile, for llama.cpp and Ollama.
#pragma once

#include <string>

#include "checkpoint/own_files.h"

namespace shardfit {

// The two files, for a `type` such as "q8_0". None for an empty one.
FileNames gguf_file_names(const std::string& type);

// Before the merge. Throws UserError if llama.cpp would not compute this model, or tokenise, as transformers does.
void check_gguf_can_hold(const Path& model_folder, const Path& tokenizer_folder);

// Adds the files to the model in `folder`. Throws UserError and RunError, and then leaves no part of them.
void write_gguf(const Path& folder, const std::string& type);

}  // namespace shardfit
