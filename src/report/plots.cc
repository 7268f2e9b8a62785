#include "report/plots.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "report/canvas.h"
#include "report/history.h"
#include "report/state_file.h"

namespace shardfit {
namespace {

constexpr int kWidth = 1200;
constexpr int kHeight = 750;
constexpr double kLeft = 124;
constexpr double kRight = kWidth - 56;
constexpr double kTop = 120;
constexpr double kBottom = kHeight - 100;
constexpr double kLabelSize = 15;

constexpr Color kPaper{255, 255, 255};
constexpr Color kInk{24, 28, 38};
constexpr Color kLabel{92, 100, 116};
constexpr Color kGridLine{231, 234, 240};
constexpr Color kLine{47, 104, 226};
constexpr Color kFaint{184, 204, 246};
constexpr Color kAlarm{214, 48, 58};

// Round numbers around a range, and where they lie in the image.
class Axis {
 public:
  Axis(double low, double high, double least_step, double from, double to) : from_(from), to_(to) {
    if (high - low <= 1e-6 * std::abs(high)) {
      const double margin = high == 0 ? 1 : std::abs(high) / 10;
      low -= low == 0 ? 0 : margin;
      high += margin;
    }
    const double rough = std::max(high / 7 - low / 7, least_step);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    step_ = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
    first_ = std::floor(low / step_);
    intervals_ = static_cast<int>(std::clamp(std::ceil(high / step_ - 1e-9) - first_, 1.0, 16.0));
  }

  int intervals() const { return intervals_; }
  double tick(int index) const { return (first_ + index) * step_; }
  double place(double value) const { return from_ + (to_ - from_) * (value / step_ - first_) / intervals_; }

  std::string label(int index) const {
    const double largest = std::max(std::abs(tick(0)), std::abs(tick(intervals_)));
    if (largest < 1e-2 || largest >= 1e8) return fmt::format("{:.3g}", tick(index));
    if (step_ >= 1) return with_commas(std::llround(tick(index)));
    return fmt::format("{:.{}f}", tick(index), static_cast<int>(std::ceil(-std::log10(step_) - 1e-9)));
  }

 private:
  double from_;
  double to_;
  double step_ = 1;
  double first_ = 0;  // In steps.
  int intervals_ = 1;
};

// An exponential average, which keeps LLaMA-Factory's share of the old value and is not biased towards the first.
std::vector<double> smoothed(const std::vector<Curve::Point>& points) {
  const double keep = 1.8 * (1 / (1 + std::exp(-0.05 * points.size())) - 0.5);
  std::vector<double> values;
  double sum = 0;
  double weight = 0;
  for (const Curve::Point& point : points) {
    if (point.finite > 0) {
      sum = keep * sum + point.mean;
      weight = keep * weight + 1;
    }
    values.push_back(point.finite > 0 ? sum / weight : NAN);
  }
  return values;
}

class Plot {
 public:
  Plot(const std::vector<Curve::Point>& points, double last_step)
      : points_(points), x_(0, std::max(last_step, 1.0), 1, kLeft, kRight), y_(value_axis(points)) {}

  std::string draw(const std::string& title, bool smooth) {
    canvas_.text(title, {kLeft, 64}, 25, kInk);
    draw_axes();
    std::vector<double> means;
    int64_t gaps = 0;
    for (const Curve::Point& point : points_) {
      means.push_back(point.mean);
      gaps += point.gaps;
      const double x = x_.place(point.step());
      if (point.finite > 1) stroke({x, y_.place(point.low)}, {x, y_.place(point.high)}, 2.5, kFaint);
      if (point.gaps > 0) cross({x, kTop - 16});
    }
    if (gaps > 0) cross(add_to_legend(fmt::format("skipped or not finite: {}", with_commas(gaps))));
    if (!smooth) {
      draw_line(means, 3, kLine);
      return canvas_.png();
    }
    draw_line(means, 2, kFaint);
    draw_line(smoothed(points_), 3, kLine);
    for (const auto& [name, color] : {std::pair{"smoothed", kLine}, {"original", kFaint}}) {
      const Position at = add_to_legend(name);
      stroke({at.x - 14, at.y}, {at.x + 6, at.y}, 3, color);
    }
    return canvas_.png();
  }

 private:
  static Axis value_axis(const std::vector<Curve::Point>& points) {
    double low = NAN;
    double high = NAN;
    for (const Curve::Point& point : points) {
      low = std::fmin(low, point.low);
      high = std::fmax(high, point.high);
    }
    return std::isnan(low) ? Axis(0, 1, 0, kBottom, kTop) : Axis(low, high, 1e-300, kBottom, kTop);
  }

  void stroke(Position from, Position to, double width, Color color) {
    canvas_.line(std::array{from, to}, width, color);
  }

  void cross(Position at) {
    for (const double slope : {-5.0, 5.0}) stroke({at.x - 5, at.y - slope}, {at.x + 5, at.y + slope}, 2.5, kAlarm);
  }

  // From right to left. Returns where the entry's symbol goes.
  Position add_to_legend(const std::string& name) {
    canvas_.text(name, {legend_right_, 64}, kLabelSize, kLabel, Align::kRight);
    const double symbol = legend_right_ - kLabelSize * letter(name).width - 18;
    legend_right_ = symbol - 40;
    return {symbol, 64 - kLabelSize / 3};
  }

  void draw_axes() {
    const bool has_values = std::ranges::any_of(points_, [](const Curve::Point& point) { return point.finite > 0; });
    for (int index = 0; has_values && index <= y_.intervals(); ++index) {
      const double y = std::floor(y_.place(y_.tick(index))) + 0.5;
      stroke({kLeft, y}, {kRight, y}, 1.5, kGridLine);
      canvas_.text(y_.label(index), {kLeft - 16, y + kLabelSize / 2}, kLabelSize, kLabel, Align::kRight);
    }
    if (!has_values) canvas_.text("no value was finite", {kWidth / 2.0, kHeight / 2.0}, 22, kAlarm, Align::kCentre);
    stroke({kLeft, kBottom + 0.5}, {kRight, kBottom + 0.5}, 1, kLabel);
    for (int index = 0; index <= x_.intervals(); ++index) {
      const double x = std::floor(x_.place(x_.tick(index))) + 0.5;
      stroke({x, kBottom + 1}, {x, kBottom + 7}, 1, kLabel);
      canvas_.text(x_.label(index), {x, kBottom + 34}, kLabelSize, kLabel, Align::kCentre);
    }
    canvas_.text("step", {(kLeft + kRight) / 2, kBottom + 70}, 17, kLabel, Align::kCentre);
  }

  void draw_line(const std::vector<double>& values, double width, Color color) {
    std::vector<Position> run;
    const auto end_run = [&] {
      canvas_.line(run, width, color);
      if (run.size() == 1 || (points_.size() <= 30 && color == kLine)) {
        for (const Position& position : run) canvas_.line(std::array{position}, 2.5 * width, color);
      }
      run.clear();
    };
    for (std::size_t i = 0; i < points_.size(); ++i) {
      if (points_[i].gaps > 0) {
        end_run();
      } else {
        run.push_back({x_.place(points_[i].step()), y_.place(values[i])});
      }
    }
    end_run();
  }

  const std::vector<Curve::Point>& points_;
  Axis x_;
  Axis y_;
  Canvas canvas_{kWidth, kHeight, kPaper};
  double legend_right_ = kRight;
};

std::string title_of(const std::string& key) {
  if (key == "loss") return "training loss";
  if (key == "grad_norm") return "gradient norm";
  std::string title = lower(key.starts_with("eval_") ? "evaluation " + key.substr(5) : key);
  std::ranges::replace(title, '_', ' ');
  return title;
}

// LLaMA-Factory draws the two losses, and ms-swift every curve. Empty for a curve that is not drawn.
std::string file_of(const std::string& key, const OutputSettings& output) {
  if (!output.result_in_checkpoint) return key == "loss" || key == "eval_loss" ? "training_" + key + ".png" : "";
  std::string name = key.starts_with("eval_") ? key : "train_" + key;
  for (const char separator : {'/', '.'}) std::ranges::replace(name, separator, '_');
  return "images/" + name + ".png";
}

}  // namespace

void write_plots(const OutputSettings& output, OwnFiles& own) {
  const History history = read_history(output.dir / StateFile::kName);
  for (const auto& [key, curve] : history.curves) {
    const std::string name = file_of(key, output);
    if (name.empty()) continue;
    own.write(name, Plot(curve.points(), history.step).draw(title_of(key), key == "loss"), OwnFiles::Part::kResults);
  }
}

}  // namespace shardfit
