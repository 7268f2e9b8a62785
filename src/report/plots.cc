#include "report/plots.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "companion/companion.h"
#include "report/history.h"
#include "report/state_file.h"

namespace shardfit {
namespace {

std::string title_of(const std::string& key) {
  if (key == "loss") return "training loss";
  if (key == "grad_norm") return "gradient norm";
  std::string title = lower(key.starts_with("eval_") ? "evaluation " + key.substr(5) : key);
  std::ranges::replace(title, '_', ' ');
  return title;
}

// LLaMA-Factory draws the losses and the share of pairs ranked right, and ms-swift every curve. Empty for a curve that
// is not drawn.
std::string file_of(const std::string& key, const OutputSettings& output) {
  std::string name = key + ".png";
  std::replace_if(
      name.begin(), name.end() - 4, [](char letter) { return letter == '/' || letter == '.'; }, '_');
  const bool is_drawn = key == "loss" || key == "eval_loss" || key == "rewards/accuracies";
  if (!output.result_in_checkpoint) return is_drawn ? "training_" + name : "";
  return (key.starts_with("eval_") ? "images/" : "images/train_") + name;
}

}  // namespace

void write_plots(const OutputSettings& output, OwnFiles& own) {
  const History history = read_history(output.dir / StateFile::kName);
  Companion python("plots");
  for (const auto& [key, curve] : history.curves) {
    const std::string name = file_of(key, output);
    if (name.empty()) continue;
    Json points = Json::array();
    for (const Curve::Point& point : curve.points()) {
      points.push_back({point.step(), point.mean, point.low, point.high, point.gaps});
    }
    const Json plot = {
        {"title", title_of(key)}, {"points", points}, {"last_step", history.step}, {"smooth", key == "loss"}};
    const std::vector<char> png = python.call("draw", plot);
    own.write(name, {png.data(), png.size()}, OwnFiles::Part::kResults);
  }
}

}  // namespace shardfit
