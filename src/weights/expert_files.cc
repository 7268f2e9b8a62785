#include "weights/expert_files.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "arch/experts.h"
#include "arch/family.h"
#include "base/error.h"
#include "weights/elements.h"

namespace shardfit {
namespace {

std::vector<float> read_preferences(const Path& folder, const FolderEntries& stored, const std::string& name,
                                    int64_t experts) {
  const auto found = stored.find(name);
  const std::optional<DType> type = found == stored.end() ? std::nullopt : found->second.entry.dtype;
  if (!type || found->second.entry.shape != std::vector{experts}) {
    throw UserError(
        fmt::format("{}: the weights lack tensor {} of shape [{}]. Check that config.json and the weights come from "
                    "the same model.",
                    folder.string(), name, experts));
  }
  std::vector<float> values(experts);
  read_elements({found->second.file, found->second.entry.offset, *type, experts}, 0, values);
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    damaged(found->second.file, fmt::format("tensor {} is not finite", name));
  }
  return values;
}

class TransposedCoding : public Coding {
 public:
  TransposedCoding(StoredTensor matrix, int64_t columns) : matrix_(std::move(matrix)), columns_(columns) {}

  void read(int64_t first, std::span<float> into) const override {
    constexpr int64_t kPieceElements = 1 << 16;
    const int64_t rows = matrix_.elements / columns_;
    const int64_t step = ceil_div(kPieceElements, columns_);
    const int64_t end = first + std::ssize(into);
    std::vector<float> piece;
    for (int64_t top = 0; top < rows; top += step) {
      const int64_t bottom = std::min(top + step, rows);
      piece.resize((bottom - top) * columns_);
      read_elements(matrix_, top * columns_, piece);
      for (int64_t column = first / rows; column * rows < end; ++column) {
        for (int64_t at = std::max(first, column * rows + top); at < std::min(end, column * rows + bottom); ++at) {
          into[at - first] = piece[(at - column * rows - top) * columns_ + column];
        }
      }
    }
  }

  std::vector<FileRange> ranges() const override { return matrix_.ranges(); }

 private:
  StoredTensor matrix_;
  int64_t columns_;
};

class StackedCoding : public Coding {
 public:
  StackedCoding(std::vector<StoredTensor> matrices, int64_t columns, int64_t diagonal)
      : matrices_(std::move(matrices)), columns_(columns), diagonal_(diagonal) {}

  void read(int64_t first, std::span<float> into) const override {
    std::vector<float> matrix(matrices_.front().elements);
    const int64_t band = std::ssize(matrix) * diagonal_;  // A matrix and the zeros beside it.
    const int64_t end = first + std::ssize(into);
    for (int64_t index = first / band; index * band < end; ++index) {
      read_elements(matrices_.at(index), 0, matrix);
      for (int64_t at = std::max(first, index * band); at < std::min(end, (index + 1) * band); ++at) {
        const int64_t run = (at - index * band) / columns_;
        into[at - first] =
            run % diagonal_ == index % diagonal_ ? matrix[run / diagonal_ * columns_ + at % columns_] : 0;
      }
    }
  }

  std::vector<FileRange> ranges() const override {
    std::vector<FileRange> all;
    for (const StoredTensor& matrix : matrices_) std::ranges::copy(matrix.ranges(), std::back_inserter(all));
    return all;
  }

 private:
  std::vector<StoredTensor> matrices_;
  int64_t columns_;
  int64_t diagonal_;
};

}  // namespace

void fit_experts(const Path& folder, const FolderEntries& stored, ModelSpec& spec) {
  for (ExpertsSpec* experts : branches_of<ExpertsSpec>(spec)) {
    const std::string layer = spec.prefix_of_layer(experts->layer);
    const auto has = [&](const std::string& module, const std::string& rest) {
      return stored.contains(fmt::format("{}{}.{}", layer, module, rest));
    };
    if (has(kExpertsModule, experts->router + ".weight")) experts->module = kExpertsModule;
    if (has(experts->module, "experts.gate_up_proj")) experts->fused = true;
    if (!experts->transposed && has(experts->module, "experts.0." + experts->split_names[0] + ".weight")) {
      experts->fused = false;
    }
    if (experts->lies_either_way && experts->fused) {  // If one of the two is square, the other is not.
      const auto is_turned = [&](const char* name, int64_t inputs, int64_t outputs) {
        const auto found = stored.find(fmt::format("{}{}.experts.{}", layer, experts->module, name));
        return found != stored.end() && inputs != outputs &&
               found->second.entry.shape == std::vector{experts->count, inputs, outputs};
      };
      experts->transposed = is_turned("gate_up_proj", spec.hidden, 2 * experts->width) ||
                            is_turned("down_proj", experts->width, spec.hidden);
      if (experts->transposed && (spec.hidden == experts->width || spec.hidden == 2 * experts->width)) {
        throw UserError(fmt::format(
            "{}: its experts are stored transposed, and some are square, which transformers would load the wrong way "
            "round. Save gate_up_proj and down_proj as [experts, outputs, inputs].",
            folder.string()));
      }
    }
    if (experts->preference.empty()) continue;
    std::string name = fmt::format("{}{}.{}.{}", layer, experts->module, experts->router, experts->preference);
    experts->preferences = read_preferences(folder, stored, name, experts->count);
    if (std::ranges::count(spec.unused_prefixes, name) == 0) spec.unused_prefixes.push_back(std::move(name));
  }
}

StoredTensor transposed(const StoredTensor& matrix, int64_t columns) {
  return {.file = matrix.file,
          .offset = matrix.offset,
          .elements = matrix.elements,
          .coding = std::make_shared<const TransposedCoding>(matrix, columns)};
}

StoredTensor stacked(std::vector<StoredTensor> matrices, int64_t columns, int64_t diagonal) {
  StoredTensor whole{.file = matrices.at(0).file,
                     .offset = matrices[0].offset,
                     .elements = matrices[0].elements * std::ssize(matrices) * diagonal};
  whole.coding = std::make_shared<const StackedCoding>(std::move(matrices), columns, diagonal);
  return whole;
}

}  // namespace shardfit
