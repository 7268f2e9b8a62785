// The engine's LanguageModel: the layers that train, run forward on whole weights and with a key-value cache.
#pragma once

#include <memory>

#include "device/backend.h"
#include "launch/language_model.h"

namespace shardfit {

// As load_language_model(). All its work runs on the calling thread, and on that thread's current device queue.
std::unique_ptr<LanguageModel> make_cached_model(const PreparedJob& prepared, const InferencePlan& plan,
                                                 std::unique_ptr<Backend> backend);

}  // namespace shardfit
