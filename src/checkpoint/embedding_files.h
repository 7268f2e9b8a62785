// What makes a saved folder an embedding model: sentence-transformers' files, and a record of how texts are encoded.
//
// sentence-transformers strips each text, and so cannot be handed a template that ends in white space. The saved
// tokenizer therefore adds the template itself, and encode() of the bare text gives the vector of `shardfit embed`.
#pragma once

#include "checkpoint/side_files.h"

namespace shardfit {

constexpr const char* kEmbeddingRecordFile = "shardfit_embedding.json";

// `folder` already holds the tokenizer. Logs a warning if sentence-transformers cannot be made to apply the template.
void write_embedding_files(const SideFileSources& sources, const Tokenizer& tokenizer, const Path& folder);

// Whether shardfit or ms-swift says that it saved an embedding model or adapter there.
bool holds_embedding_model(const Path& folder);

// Fills in what `job` leaves open, so that texts and vectors are those of the last adapter that describes them, or else
// of the model: by its record, or by sentence-transformers' files. Throws UserError for what cannot be followed.
void adopt_embedding_model(const Path& folder, const std::vector<Path>& adapters, Job& job);

// Where the folder's tokenizer is, without a template built in.
Path plain_tokenizer_folder(const Path& folder);

}  // namespace shardfit
