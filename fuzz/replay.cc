// Runs a target on the given files, without libFuzzer, and prints "accepted" or the refusal for each.
#include <iostream>

#include "fuzz.h"

int main(int argc, char** argv) try {
  for (int i = 1; i < argc; ++i) {
    const std::string input = shardfit::read_file(argv[i]);
    LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(input.data()), input.size());
    const std::string& refusal = shardfit::fuzz::last_refusal;
    std::cout << argv[i] << ": " << (refusal.empty() ? "accepted" : refusal) << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
