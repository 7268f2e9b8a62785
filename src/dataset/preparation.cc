#include "dataset/preparation.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "dataset/packing.h"
#include "dataset/row_order.h"
#include "dataset/row_tables.h"
#include "dataset/workers.h"
#include "templates/tools.h"

namespace shardfit {
namespace {

// One pass over all data sets. Rows are numbered through them all, whatever becomes of each.
struct Reading {
  Split order;
  std::vector<bool> kept;
  std::vector<std::string> files;
  std::vector<std::string> images_left_out;
  Remarks remarks;
  RowTally tally;
  bool has_tools = false;
  bool has_images = false;
};

// Counts the samples that the rows so far make: those of a preview, or at least those of streaming's steps.
class Progress {
 public:
  // `pack_size` is 0 if rows are not packed.
  Progress(RowUse use, int64_t block_size, int64_t pack_size)
      : use_(use), block_size_(pack_size > 0 ? pack_size : block_size), packs_(pack_size > 0) {}

  void add(const ConvertedRow& row) {
    if (row.fault.empty() && row.pieces.empty()) {  // It was only checked.
      ++shown_;
      return;
    }
    if (use_ != RowUse::kTextStream && !packs_) {
      shown_ +=
          use_ == RowUse::kExample || use_ == RowUse::kRated ? (row.pieces.empty() ? 0 : 1) : std::ssize(row.pieces);
      return;
    }
    if (records_++ % kRowsPackedTogether == 0 && !packs_) tokens_ = 0;
    for (const EncodedRow& piece : row.pieces) tokens_ += std::ssize(piece.ids);
    shown_ += tokens_ / block_size_;
    tokens_ %= block_size_;
  }
  int64_t shown() const { return shown_; }

 private:
  RowUse use_;
  int64_t block_size_;
  bool packs_;
  int64_t shown_ = 0;
  int64_t records_ = 0;
  int64_t tokens_ = 0;  // Of the block that is being filled.
};

// Of each row read. A row of tokens is a copy of the text that gives those tokens.
class RowIdentities {
 public:
  void add(const ConvertedRow& row) {
    all_.push_back(row.identity.value_or(kUnreadable));
    has_tokens_ |= row.is_tokens;
    if (row.is_tokens) return;
    for (const EncodedRow& piece : row.pieces) texts_.emplace_back(identity_as_tokens(piece), all_.back());
  }

  std::vector<std::uint64_t> take() {
    std::vector<TextOfTokens> texts = std::move(texts_);
    if (!has_tokens_) return std::move(all_);
    std::ranges::sort(texts);
    for (std::uint64_t& identity : all_) {
      const auto text = std::ranges::lower_bound(texts, identity, {}, &TextOfTokens::first);
      if (text != texts.end() && text->first == identity) identity = text->second;
    }
    return std::move(all_);
  }

 private:
  using TextOfTokens = std::pair<std::uint64_t, std::uint64_t>;  // A piece's identity as tokens, and its row's.

  std::vector<std::uint64_t> all_;
  std::vector<TextOfTokens> texts_;
  bool has_tokens_ = false;
};

// Once the rows are arranged.
void count_draws(Reading& reading) {
  const Split& order = reading.order;
  RowTally& tally = reading.tally;
  std::vector<bool> drawn(reading.kept.size());
  for (const RowList* rows : {&order.train, &order.evaluation, &order.copies}) {
    for (const int64_t row : *rows) drawn[row] = true;
  }
  tally.copies_of_held_out = std::ranges::count_if(order.copies, [&](int64_t row) { return reading.kept[row]; });
  tally.drawn_and_lost = tally.copies_of_held_out;
  for (std::size_t row = 0; row < drawn.size(); ++row) {
    tally.drawn += drawn[row] ? 1 : 0;
    tally.drawn_and_lost += drawn[row] && !reading.kept[row] ? 1 : 0;
  }
  if (tally.copies_of_held_out > 0) {
    reading.remarks.warnings.push_back(fmt::format("{} of the training data{}the evaluation data has the same.",
                                                   counted(tally.copies_of_held_out, "row"), kLeftOutBecause));
  }
  if (order.evaluates_training_rows) {
    tally.not_held_out = std::ssize(order.evaluation);
    reading.remarks.warnings.emplace_back(
        "the evaluation data is the training data, so its loss does not tell how the model does on new text.");
  }
}

// 0 if rows are not packed.
int64_t pack_size_of(const DataJob& job, int64_t cutoff) {
  const DataSettings& settings = job.converter.settings;
  if (!settings.packing || job.first_rows || job.converter.use != RowUse::kConversation) return 0;
  return settings.packing_length > 0 ? settings.packing_length : cutoff;
}

constexpr int64_t kAllSamples = std::numeric_limits<int64_t>::max();

// The count of samples at which to stop reading that training set, if there are `before` from the sets before it.
int64_t goal_of(const DataJob& job, std::size_t set, int64_t before) {
  const DataSettings& settings = job.converter.settings;
  if (job.first_rows || settings.streamed_samples == 0) return job.first_rows.value_or(kAllSamples);
  auto wanted = static_cast<double>(settings.streamed_samples);
  if (const double held_out = settings.val_size; held_out > 0 && job.evaluation.empty()) {
    wanted = held_out < 1 ? std::ceil(wanted / (1 - held_out)) : wanted + held_out;
  }
  if (settings.mixing == Mixing::kConcatenate) return static_cast<int64_t>(wanted);
  // Chances go by rows, and a set's rows tell nothing of the packs that the others' fill.
  const std::vector<double>& chances = settings.interleave_probabilities;
  const bool is_drawn = set < chances.size();
  if (!settings.packing) wanted *= is_drawn ? chances[set] : 1.0 / static_cast<double>(job.train.size());
  constexpr double kDeviations = 5;  // That the draws may take more.
  return before + static_cast<int64_t>(wanted + (is_drawn ? kDeviations * std::sqrt(wanted) : 0)) + 1;
}

// Without an encoding there is no store. If `needed` is not empty, only those rows are tokenised.
Reading read_all(const DataJob& job, const Encoding* encoding, RowStore* store, const std::vector<bool>& needed) {
  const DataSettings& settings = job.converter.settings;
  Workers workers(job.threads);
  Reading reading;
  const bool evaluates = !job.first_rows && (!job.evaluation.empty() || settings.val_size > 0);
  RowIdentities identities;  // If `evaluates`.
  const int64_t cutoff = encoding == nullptr ? 1 : encoding->cutoff;
  Progress progress(job.converter.use, cutoff, pack_size_of(job, cutoff));
  const auto read_sets = [&](const std::vector<DataSource>& sources) {
    std::vector<DrawnSet> sets;
    for (const DataSource& source : sources) {
      const int64_t goal = &sources == &job.train ? goal_of(job, sets.size(), progress.shown()) : kAllSamples;
      const auto wants_more = [&] { return progress.shown() < goal; };
      if (!wants_more()) {
        if (job.first_rows) break;
        reading.remarks.warnings.push_back(
            fmt::format("{}: `streaming` has all the rows for `max_steps` before it gets to this data set. Interleave "
                        "the data sets to train on each.",
                        source.label));
        continue;
      }
      RowList& drawn = sets.emplace_back(DrawnSet{.samples = source.samples}).rows;
      Scan scan{.converter = job.converter, .encoding = encoding, .streams = goal != kAllSamples};
      if (!needed.empty()) {
        scan.is_needed = [&, first = std::ssize(reading.kept)](int64_t row) {
          return first + row < std::ssize(needed) && needed[first + row];
        };
      }
      scan.take = [&](const Path& file, int64_t line, const ConvertedRow& row) {
        if (reading.files.empty() || reading.files.back() != file.native()) reading.files.push_back(file);
        if (row.well_formed || settings.rules.draws_malformed_rows) drawn.push_back(std::ssize(reading.kept));
        reading.kept.push_back(row.fault.empty());
        if (evaluates) identities.add(row);
        ++reading.tally.read;
        if (!row.fault.empty()) ++(row.identity ? reading.tally.unusable : reading.tally.unreadable);
        reading.tally.cut += std::ranges::any_of(row.pieces, &EncodedRow::cut) ? 1 : 0;
        reading.has_tools |= row.has_tools;
        reading.has_images |= row.has_images;
        std::ranges::copy(row.images_left_out, std::back_inserter(reading.images_left_out));
        if (store != nullptr) store->add(row, std::ssize(reading.files) - 1, line);
        progress.add(row);
        return wants_more();
      };
      scan_rows(source, scan, workers, reading.remarks);
    }
    return sets;
  };
  std::vector<DrawnSet> train = read_sets(job.train);
  if (job.first_rows) {
    for (const DrawnSet& set : train)
      reading.order.train.insert(reading.order.train.end(), set.rows.begin(), set.rows.end());
  } else {
    std::vector<DrawnSet> evaluation = read_sets(job.evaluation);
    reading.order = arrange_rows(settings, std::move(train), std::move(evaluation), identities.take());
    count_draws(reading);
  }
  return reading;
}

// Where the draws may pass over most rows, a first reading finds those that are worth tokenising. Empty: all.
std::vector<bool> find_needed(const DataJob& job) {
  const auto sampled = [](const DataSource& source) { return source.samples.has_value(); };
  const bool selective = std::ranges::any_of(job.train, sampled) || std::ranges::any_of(job.evaluation, sampled) ||
                         job.converter.settings.mixing == Mixing::kInterleaveUnder;
  if (!selective || job.first_rows || job.converter.settings.streamed_samples > 0) return {};
  const Reading reading = read_all(job, nullptr, nullptr, {});
  std::vector<bool> needed(reading.kept.size());
  for (const int64_t row : reading.order.train) needed[row] = true;
  for (const int64_t row : reading.order.evaluation) needed[row] = true;
  for (const int64_t row : reading.order.copies) needed[row] = true;  // With their tokens known, the split may move.
  return needed;
}

// Throws unless both parts have the rows that the job asks for.
void check_counts(const DataJob& job, const Reading& reading, RowCounts counts, int64_t block_size) {
  const DataSettings& settings = job.converter.settings;
  const bool splits = !job.first_rows && job.evaluation.empty() && !reading.order.evaluation.empty();
  if (counts.train > 0 && (counts.evaluation > 0 || reading.order.evaluation.empty())) return;
  const char* part = counts.train == 0 ? "training" : "evaluation";
  if (block_size > 0 && !reading.order.train.empty()) {
    throw UserError(
        fmt::format("The texts for {} do not fill one block of {}. Add text, lower `cutoff_len`, or set "
                    "`packing: false`.",
                    part, counted(block_size, "token")));
  }
  if (splits) {
    throw UserError(fmt::format(
        "`{}` {} leaves no usable row for {}: the data has {}, and copies of a row count as one. {} it, remove it, "
        "or add rows.",
        settings.rules.split_key, settings.val_size, part, counted(std::ssize(reading.kept), "row"),
        counts.train == 0 ? "Lower" : "Raise"));
  }
  throw UserError(fmt::format("None of the rows drawn for {} can be used. Correct them, or draw more. {}", part,
                              join(reading.remarks.warnings, " ")));
}

RowTable make_table(const DataJob& job, const StoredRows& stored, const RowList& order, int64_t pack_size) {
  const RowConverter& converter = job.converter;
  if (converter.use == RowUse::kExample) {
    return embedding_table(stored, order, !converter.embedding.takes_negatives());
  }
  if (converter.settings.traits().compares_answers()) return preference_table(stored, order);
  return pack_size > 0 ? packed_table(stored, order, converter.settings.rules, pack_size) : plain_table(stored, order);
}

int64_t example_count(const RowTable& table) { return table.examples.count(std::ssize(table.rows)); }

std::string summarise(const DataJob& job, const Reading& reading, const TokenTables& tables,
                      std::span<const RowPlace> places, int64_t cutoff) {
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t with_images = 0;
  const RowUse use = job.converter.use;
  const int64_t rows = use == RowUse::kRated ? example_count(tables.train) : std::ssize(tables.train.rows);
  for (const int64_t row : std::span(tables.train.rows).first(rows)) {
    tokens += places[row].size.tokens;
    targets += places[row].size.targets;
    with_images += places[row].size.patches > 0 ? 1 : 0;
  }
  const char* purpose = job.converter.settings.only_evaluated ? "evaluate on" : "train on";
  std::string text;
  if (use == RowUse::kLoneText) {
    text = fmt::format("Data: {} with {}", counted(rows, "text"), counted(tokens, "token"));
  } else if (use == RowUse::kExample) {
    text = fmt::format("Data: {} to {}, with {} of {}", counted(example_count(tables.train), "row"), purpose,
                       counted(rows, "distinct text"), counted(tokens, "token"));
  } else {
    const std::string packs = tables.train.examples.starts.empty() || use == RowUse::kRated
                                  ? ""
                                  : " in " + counted(example_count(tables.train), "pack");
    text = fmt::format("Data: {}{} to {}, with {} ({} in the loss)",
                       counted(rows, use == RowUse::kTextStream ? "block" : "row"), packs, purpose,
                       counted(tokens, "token"), with_commas(targets));
  }
  if (with_images > 0) text += fmt::format("; {} with images", with_commas(with_images));
  if (const int64_t held_out = example_count(tables.evaluation); held_out > 0) {
    text += fmt::format("; {} {}", with_commas(held_out),
                        reading.order.evaluates_training_rows ? "to evaluate on" : "held out");
  }
  if (reading.tally.cut > 0) {
    text += fmt::format("; {} cut to `{}` {}", with_commas(reading.tally.cut), job.converter.settings.rules.cutoff_key,
                        cutoff);
  }
  if (const int64_t left_out = reading.tally.left_out(); left_out > 0) {
    text += fmt::format("; {} left out", with_commas(left_out));
  }
  return text + ".";
}

}  // namespace

void write_token_file(const DataJob& job, const Encoding& encoding, const Digest& key, Spool& file,
                      const Path& scratch_folder) {
  const DataSettings& settings = job.converter.settings;
  const RowUse use = job.converter.use;
  const bool in_blocks = use == RowUse::kTextStream;
  RowStore rows(file, scratch_folder, use);
  Spool text_tokens(nameless_file(scratch_folder));
  RowStore texts(text_tokens, scratch_folder, use);
  RowStore& source = in_blocks ? texts : rows;

  Reading reading = read_all(job, &encoding, &source, find_needed(job));
  const Mapping records = source.records();
  const Mapping source_places = source.places();
  const StoredRows stored{records.as<Record>(), source_places.as<RowPlace>()};

  TokenTables tables{.origins = reading.files,
                     .notes = reading.remarks.notes,
                     .warnings = reading.remarks.warnings,
                     .tally = reading.tally};
  tables.images_left_out = std::move(reading.images_left_out);
  if (reading.has_tools && encoding.encoder.prints_date_for_tools()) tables.day = today();
  if (in_blocks) {
    int64_t& left_over = tables.tally.tokens_left_over;
    tables.train = block_table(stored, reading.order.train, texts, encoding.encoder, encoding.cutoff, rows, left_over);
    tables.evaluation =
        block_table(stored, reading.order.evaluation, texts, encoding.encoder, encoding.cutoff, rows, left_over);
    tables.tally.tokens_in_blocks =
        encoding.cutoff * (std::ssize(tables.train.rows) + std::ssize(tables.evaluation.rows));
    if (left_over > 0 && !job.first_rows) {
      tables.notes.push_back(
          fmt::format("The texts are joined a thousand at a time and cut into blocks of {}; what fills "
                      "no block is left out: {}.",
                      with_commas(encoding.cutoff), counted(left_over, "token")));
    }
  } else if (use == RowUse::kRated && !job.first_rows) {
    tables.train = rated_table(stored, reading.order.train, settings, encoding.cutoff, rows);
    tables.evaluation = rated_table(stored, reading.order.evaluation, settings, encoding.cutoff, rows);
  } else {
    const int64_t pack_size = pack_size_of(job, encoding.cutoff);
    tables.train = make_table(job, stored, reading.order.train, pack_size);
    tables.evaluation = make_table(job, stored, reading.order.evaluation, /*pack_size=*/0);
    if (pack_size > 0 && settings.rules.has_leaky_packing && !settings.neat_packing) {
      tables.notes.emplace_back(
          "Packed rows never see each other, as with `neat_packing`. LLaMA-Factory's plain `packing` "
          "lets a row see the earlier ones of its pack, so its losses differ.");
    }
  }
  if (job.first_rows && use != RowUse::kExample && std::ssize(tables.train.rows) > *job.first_rows) {
    tables.train.rows.resize(*job.first_rows);
  }
  check_counts(job, reading, {example_count(tables.train), example_count(tables.evaluation)},
               in_blocks ? encoding.cutoff : 0);

  const Mapping places = rows.places();
  tables.notes.insert(tables.notes.begin(), summarise(job, reading, tables, places.as<RowPlace>(), encoding.cutoff));
  write_tables(file, places.as<RowPlace>(), tables, key);
}

RowCounts count_without_tokens(const DataJob& job) {
  const Reading reading = read_all(job, nullptr, nullptr, {});
  const auto is_kept = [&](int64_t row) { return reading.kept[row]; };
  const RowCounts counts{std::ranges::count_if(reading.order.train, is_kept),
                         std::ranges::count_if(reading.order.evaluation, is_kept), reading.has_images};
  check_counts(job, reading, counts, /*block_size=*/0);
  check_losses(reading.tally, job.converter.settings, reading.remarks.warnings);
  return counts;
}

}  // namespace shardfit
