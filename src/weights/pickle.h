// Python's pickle format, as far as a dictionary of tensors needs it.
//
// Invariant: nothing is imported or called. A reference to a function or class stays a name, and a call stays a record
// of its callee and arguments.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace shardfit {

constexpr Bytes kMaxPickle = mib(16);
constexpr std::size_t kMaxPickleValues = std::size_t{1} << 20;  // A tensor takes about 20.
constexpr std::size_t kMaxPickleText = 1024;

// Values may be shared, and may form cycles.
struct PickleValue {
  enum class Kind {
    kOpaque,      // None, a truth value, a fraction.
    kInteger,     // `number`
    kText,        // `text`
    kGlobal,      // `text` is "module.name".
    kSequence,    // `items`
    kDictionary,  // `items` holds key, value, key, ...
    kCall,        // `text` names the callee; the one item holds the arguments.
    kPersistent,  // The one item is the id of something stored outside the pickle.
  };

  Kind kind = Kind::kOpaque;
  int64_t number = 0;
  std::string text;
  std::vector<PickleValue*> items;
};

class Pickle {
 public:
  // Throws UserError, naming `file`, for a malformed pickle, one past a limit, and a global that is not `allowed`.
  // An OrderedDict is allowed, and becomes a dictionary.
  Pickle(std::string_view bytes, const Path& file, const std::function<bool(std::string_view)>& allowed);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const PickleValue& root() const { return *root_; }

 private:
  std::deque<PickleValue> values_;
  const PickleValue* root_;
};

}  // namespace shardfit
