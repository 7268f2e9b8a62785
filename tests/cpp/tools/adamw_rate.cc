// Prints the seconds of the fastest of five AdamW steps. Usage: adamw_rate PARAMETERS THREADS [8bit]
#include <ATen/Parallel.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <limits>
#include <string>

#include "device/backend.h"
#include "ops/packed.h"

int main(int argc, char** argv) try {
  using namespace shardfit;
  using Clock = std::chrono::steady_clock;
  if (argc != 3 && argc != 4) return 2;
  const int64_t parameters = std::stoll(argv[1]);
  at::set_num_threads(std::stoi(argv[2]));
  const auto array = [&] { return map_pages(size_of(DType::kFloat32) * parameters).view(at::kFloat); };
  const Tensor weights = array().fill_(1), first = array(), second = array(), gradient = array().normal_();
  double best = std::numeric_limits<double>::infinity();
  for (int64_t step = 1; step <= 5; ++step) {
    const Clock::time_point start = Clock::now();
    const ops::AdamStep settings{
        .learning_rate = 1e-3, .beta1 = 0.9, .beta2 = 0.999, .epsilon = 1e-8, .weight_decay = 0.01, .step = step};
    if (argc == 4) {
      const ops::NarrowMoments moments{first.view(at::kByte).narrow(0, 0, 2 * parameters),
                                       second.narrow(0, 0, 2 * ceil_div(parameters, kByteBlock))};
      ops::adamw_8bit({}, weights, moments, gradient, settings);
    } else {
      ops::adamw(weights, first, second, gradient, settings);
    }
    best = std::min(best, std::chrono::duration<double>(Clock::now() - start).count());
  }
  std::cout << best << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
