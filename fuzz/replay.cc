// Runs a target on the given files, without libFuzzer, and prints "accepted" or "refused" for each.
#include <iostream>

#include "fuzz.h"

int main(int argc, char** argv) try {
  for (int i = 1; i < argc; ++i) {
    const std::string input = shardfit::read_file(argv[i]);
    LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(input.data()), input.size());
    std::cout << (shardfit::fuzz::last_input_was_accepted ? "accepted " : "refused ") << argv[i] << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
