// The file that holds a job's tokenised rows: the tokens and images of each, then the tables that order them, then a
// checksum. Numbers are in this machine's byte order.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dataset/dataset.h"
#include "dataset/digest.h"
#include "dataset/spool.h"

namespace shardfit {

constexpr int kTokenFileVersion = 6;

struct RowPlace {
  int64_t first_token = 0;
  int64_t line = 0;
  RowSize size;
  int32_t file = 0;
  int16_t has_labels = 0;   // They follow the ids. Without them, the ids are the labels.
  int16_t has_weights = 0;  // They follow the labels, in fp32.
  Fork fork;
};

struct TokenFile {
  Mapping content;
  std::vector<std::string> origins;  // The data files.
};

struct RowTable {
  RowList rows;  // Indices into a list of places.
  Examples examples;
};

struct TokenTables {
  RowTable train;
  RowTable evaluation;
  std::vector<std::string> origins;
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
  RowTally tally;
  std::string day;  // The only one on which the tokens are right, if the template printed the date.
  std::vector<std::string> images_left_out;  // Files. If one is changed, its row may fit after all.
};

// Ends a file that holds the tokens so far. Throws RunError.
void write_tables(Spool& file, std::span<const RowPlace> places, const TokenTables& tables, const Digest& key);

// Whether the file is whole, unchanged since it was written, made for `key`, and not out of date.
bool is_sound_token_file(const File& file, const Digest& key);

// Of a sound file. Leaves `chat` empty. Throws RunError.
Dataset map_token_file(const File& file);

}  // namespace shardfit
