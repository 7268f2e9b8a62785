#include "arch/mlp.h"

namespace shardfit {

void MlpSpec::describe(const Describer& to) const {
  std::vector<Describer::Module> modules;
  modules.reserve(in.size());
  for (const std::string& name : in) modules.push_back({name, in_width() / std::ssize(in)});
  to.linear(kIn, modules, to.hidden(), bias);
  to.linear(kOut, {{out, to.hidden()}}, width, bias);

  // The backward turns kProjected into its gradient. The activation is cheaper to make again than to keep.
  to.save(kProjected, {.name = "saved_mlp_in", .room = {in_width()}, .label = "the MLP's first projection"});
  to.scratch(kActivated, {.name = "mlp_activation", .room = {width}, .label = "the MLP's activation"});
  to.whole().cost.streamed += 9.0 * static_cast<double>(width);
}

}  // namespace shardfit
