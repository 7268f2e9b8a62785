// pack_weights FILE nf4|fp4|int8 nested|plain FOLDER
// Writes the records of each matrix of a weight file whose name has "_proj", as training would hold them.
#include <ATen/ops/empty.h>

#include <algorithm>
#include <iostream>
#include <string_view>

#include "shard/formats.h"
#include "state_io/packer.h"

int main(int count, char** words) try {
  using namespace shardfit;
  if (count != 5) return 2;
  const std::string_view code = words[2];
  for (const auto& [name, entry] : read_weight_file(words[1])) {
    if (entry.shape.size() != 2 || name.find("_proj") == std::string::npos) continue;
    const Format format = code == "int8" ? Format{Code::kInt8, entry.shape[1]}
                                         : Format{code == "nf4" ? Code::kNf4 : Code::kFp4, kFourBitBlock,
                                                  std::string_view(words[3]) == "nested"};
    Group group{{{.name = name, .elements = entry.tensor.elements, .format = format}}, entry.tensor.elements};
    pack_group(group, /*ranks=*/1);
    const WeightIndex index{{name, entry.tensor}};
    Packer packer(index, DType::kFloat32);
    const Tensor packed = at::empty({group.words}, scalar_type(kPackedWord));
    // Shards and chunks cut records anywhere.
    for (const Range chunk : chunks_of({0, group.words}, group.words / 3 + 1))
      packer.load(group, chunk, slice(packed, chunk));
    File::create(Path(words[4]) / name).write_at({}, packed.const_data_ptr(), format.size(entry.tensor.elements));
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
