// What each dialect reads in its own way. The keys that they share are read afterwards, by trainer.h.
#pragma once

#include "config/settings.h"

namespace shardfit::config {

// These fill in the model, the data, the tuning and the precision, and set the defaults that follow from them.
void read_llamafactory_job(Settings& settings, Purpose purpose, Job& job, Problems& problems);
void read_swift_job(Settings& settings, Purpose purpose, Dialect dialect, Job& job, Problems& problems);

// LLaMA-Factory's variable ALLOW_EXTRA_ARGS.
bool allows_extra_arguments();

// The template, the system text and the added tokens.
void read_llamafactory_template(Settings& settings, DataSettings& data);
void read_swift_template(Settings& settings, DataSettings& data);

// The loss of an ms-swift job, from its keys, its model_kwargs and the environment. Sets `reads_keyword` if it takes
// any of `keywords`.
EmbeddingSettings read_embedding(Settings& settings, Task task, const Value& keywords, bool& reads_keyword);

// Every honoured key with the value that applies, as the text of ms-swift's args.json.
std::string arguments_json(const Settings& settings, const Job& job);

}  // namespace shardfit::config
