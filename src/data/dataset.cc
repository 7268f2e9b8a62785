#include "data/dataset.h"

#include <fmt/core.h>
#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <exception>
#include <functional>
#include <limits>
#include <nlohmann/json.hpp>
#include <numeric>
#include <thread>

#include "base/error.h"
#include "base/text.h"
#include "data/chat_template.h"
#include "data/encoding.h"
#include "data/row_audit.h"
#include "data/row_reader.h"
#include "data/shuffle.h"

namespace shardfit {
namespace {

// A batch is read by one thread and worked on by all. It ends at whichever limit comes first.
constexpr int64_t kBatchRows = 2048;
constexpr Bytes kBatchSize = mib(4);
constexpr int64_t kRowsPerThread = 16;  // Fewer are not worth starting one.
constexpr int64_t kAll = std::numeric_limits<int64_t>::max();

// Gets each conversation, with its file and line, on any thread. Throws BadRow or UserError.
using Encoder = std::function<EncodedRow(Conversation, const Path&, int64_t)>;

// Every data set's rows, joined in file order.
struct MergedRows {
  TokenRows kept;
  std::vector<bool> is_kept;  // For each row that was read.
  int64_t cut = 0;
};

struct Work {
  RawRow raw;
  RowAudit::Fields fields;
  EncodedRow encoded;
  std::string fault;         // Why the row is left out.
  std::exception_ptr error;  // Raised in file order, so that the first one in the file is reported.
};

// Empty at the end of the file.
std::vector<Work> read_batch(RowReader& reader, int64_t most) {
  std::vector<Work> batch;
  try {
    for (Bytes size; std::ssize(batch) < std::min(most, kBatchRows) && size < kBatchSize;) {
      std::optional<RawRow> row = reader.next();
      if (!row) break;
      size += Bytes{std::ssize(row->text)};
      batch.push_back({.raw = std::move(*row)});
    }
  } catch (const UserError&) {
    batch.push_back({.error = std::current_exception()});
  }
  return batch;
}

// `action` must not throw.
void for_each_in_parallel(std::vector<Work>& batch, int threads, const std::function<void(Work&)>& action) {
  std::atomic<std::size_t> next = 0;
  const auto run = [&] {
    for (std::size_t index = next++; index < batch.size(); index = next++) action(batch[index]);
  };
  std::vector<std::jthread> others(std::clamp<int64_t>(std::ssize(batch) / kRowsPerThread, 1, std::max(threads, 1)) -
                                   1);
  for (std::jthread& thread : others) thread = std::jthread(run);
  run();
}

// Reads until `wanted` rows are kept in all, or to the end.
MergedRows read_rows(const DataSettings& settings, const Encoder& encode, int threads, int64_t wanted,
                     std::vector<std::string>& warnings) {
  MergedRows merged;
  for (const DataSource& source : find_sources(settings, warnings)) {
    if (merged.kept.count() >= wanted) break;
    RowAudit audit(source);
    const auto rows_left = [&] {
      return std::min(settings.max_samples.value_or(kAll) - audit.rows(), wanted - merged.kept.count());
    };
    for (const Path& file : source.files) {
      if (rows_left() <= 0) break;
      const auto process = [&](Work& work) {
        if (work.error) return;
        try {
          const Json row = parse_row(work.raw, file);
          work.fields = audit.fields_of(row);
          work.encoded = encode(read_conversation(row, source), file, work.raw.line);
        } catch (const BadRow& bad) {
          work.fault = bad.what();
        } catch (...) {
          work.error = std::current_exception();
        }
      };
      RowReader reader(file);
      for (auto batch = read_batch(reader, rows_left()); !batch.empty(); batch = read_batch(reader, rows_left())) {
        for_each_in_parallel(batch, threads, process);
        for (const Work& work : batch) {
          if (work.error) std::rethrow_exception(work.error);
          audit.record(file, work.raw.line, work.fields, work.fault);
          merged.is_kept.push_back(work.fault.empty());
          if (work.fault.empty()) merged.kept.add(work.encoded.ids, work.encoded.labels, file.native(), work.raw.line);
          merged.cut += work.encoded.cut ? 1 : 0;
        }
      }
    }
    audit.conclude(/*read_all=*/rows_left() > 0, warnings);
  }
  return merged;
}

// Indices of kept rows.
struct Split {
  RowList train;
  RowList evaluation;
};

// Rows are drawn before the bad ones are left out, as in LLaMA-Factory, so the same ones are held out.
Split split_rows(const std::vector<bool>& is_kept, double val_size, int64_t seed) {
  const int64_t total = std::ssize(is_kept);
  const double held_out = val_size <= 1e-6 ? 0 : val_size < 1 ? std::ceil(val_size * total) : std::floor(val_size);
  RowList order(total);
  std::iota(order.begin(), order.end(), 0);
  if (held_out > 0) order = numpy_permutation(total, seed);

  RowList kept_before(total);
  std::exclusive_scan(is_kept.begin(), is_kept.end(), kept_before.begin(), int64_t{0});
  Split split;
  for (int64_t at = 0; at < total; ++at) {
    if (is_kept[order[at]]) (at < held_out ? split.evaluation : split.train).push_back(kept_before[order[at]]);
  }
  if (held_out > 0 && (split.train.empty() || split.evaluation.empty())) {
    throw UserError(fmt::format("`val_size` {} leaves no usable row for {}: the data has {}. {} it, or add rows.",
                                val_size, split.train.empty() ? "training" : "evaluation", counted(total, "row"),
                                split.train.empty() ? "Lower" : "Raise"));
  }
  return split;
}

std::string summarise(const Dataset& dataset, const MergedRows& merged, int64_t cutoff) {
  int64_t tokens = 0;
  int64_t targets = 0;
  for (const RowSize size : dataset.train.sizes()) {
    tokens += size.tokens;
    targets += size.targets;
  }
  std::string text = fmt::format("Data: {} to train on, with {} ({} scored)", counted(dataset.train.count(), "row"),
                                 counted(tokens, "token"), with_commas(targets));
  if (dataset.evaluation.count() > 0) text += fmt::format("; {} held out", with_commas(dataset.evaluation.count()));
  if (merged.cut > 0) text += fmt::format("; {} cut to `cutoff_len` {}", with_commas(merged.cut), cutoff);
  const int64_t left_out = std::ssize(merged.is_kept) - merged.kept.count();
  if (left_out > 0) text += fmt::format("; {} left out", with_commas(left_out));
  return text + ".";
}

Dataset tokenise(const DataSettings& settings, const Tokenizer& tokenizer, int64_t vocabulary, int threads,
                 int64_t wanted, double val_size) {
  Dataset dataset;
  const ChatTemplate chat = find_template(settings);
  dataset.chat = make_chat_format(chat, tokenizer, vocabulary, dataset.warnings);
  const auto encode = [&](Conversation conversation, const Path& file, int64_t line) {
    EncodedRow row = encode_conversation(std::move(conversation), chat, tokenizer, settings.cutoff_len);
    if (const int32_t id = std::ranges::max(row.ids); id >= vocabulary) {
      throw UserError(
          fmt::format("{}:{}: this row has the token {} (id {}), but the model has embeddings for only {} ids. Remove "
                      "it from the row, or use the tokenizer that belongs to the model.",
                      file.string(), line, in_quotes(tokenizer.decode({&id, 1})), id, vocabulary));
    }
    return row;
  };
  const MergedRows merged = read_rows(settings, encode, threads, wanted, dataset.warnings);
  const Split split = split_rows(merged.is_kept, val_size, settings.split_seed);
  dataset.train = merged.kept.select(split.train);
  dataset.evaluation = merged.kept.select(split.evaluation);
  dataset.notes.push_back(summarise(dataset, merged, settings.cutoff_len));
  return dataset;
}

}  // namespace

Dataset load_dataset(const DataSettings& settings, const Tokenizer& tokenizer, int64_t vocabulary, int threads) {
  Dataset dataset = tokenise(settings, tokenizer, vocabulary, threads, kAll, settings.val_size);
  malloc_trim(0);  // The plan counts what the rows hold, not what reading them left in the allocator.
  return dataset;
}

Dataset preview_dataset(const DataSettings& settings, const Tokenizer& tokenizer, int64_t vocabulary, int64_t count) {
  return tokenise(settings, tokenizer, vocabulary, /*threads=*/1, count, /*val_size=*/0);
}

RowCounts count_rows(const DataSettings& settings) {
  const auto no_tokens = [](const Conversation& /*conversation*/, const Path& /*file*/, int64_t /*line*/) {
    return EncodedRow{};
  };
  std::vector<std::string> warnings;
  const MergedRows merged = read_rows(settings, no_tokens, /*threads=*/1, kAll, warnings);
  const Split split = split_rows(merged.is_kept, settings.val_size, settings.split_seed);
  return {std::ssize(split.train), std::ssize(split.evaluation)};
}

}  // namespace shardfit
