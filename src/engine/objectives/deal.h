// Rows as they are dealt to the ranks and packed into sweeps. Every rank works out the same.
#pragma once

#include "model/batch.h"

namespace shardfit {

struct Deal {
  // `turn` shifts the shares among the ranks, so that the largest does not always go to the same one.
  Deal(RowsInPlay rows, const ModelContext& model, int rank, int ranks, int64_t turn);

  int64_t sweeps() const { return std::ssize(own); }

  // The runs of sweeps that all need their forward before any has its backward.
  std::vector<Range> rounds() const { return chunks_of({0, sweeps()}, is_one_loss ? sweeps() : 1); }

  RowsInPlay rows;
  std::vector<SweepRows> own;  // This rank's sweeps. All ranks have equally many.
  std::vector<int64_t> rank_tokens;
  double flops = 0;  // Without recomputation.

  // Targets are counted sweep by sweep, within a sweep rank by rank, and then row by row.
  int64_t targets = 0;
  std::vector<std::vector<Range>> targets_of;  // By sweep, then by rank.
  RowList first_target;                        // For each place in rows.list.

  // For the objective to fill in.
  RowList examples;          // That the rows are of.
  bool is_one_loss = false;  // Otherwise a row's loss needs no row of another sweep.
};

}  // namespace shardfit
