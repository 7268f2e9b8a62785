// A library that is loaded only when it is needed, and then stays.
#pragma once

#include <dlfcn.h>

#include <string>

#include "base/error.h"

namespace shardfit {

// Throws RunError.
class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& path) : handle_(checked(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL))) {}

  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(checked(dlsym(handle_, name)));
  }

 private:
  static void* checked(void* result) {
    if (result == nullptr) throw RunError(dlerror());
    return result;
  }

  void* handle_;
};

}  // namespace shardfit

// The function of that name, with the type that its header declares.
#define SHARDFIT_FUNCTION_OF(library, name) (library).function<decltype(name)>(#name)
