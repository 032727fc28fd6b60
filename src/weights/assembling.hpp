// Weights from windows of others, for a framework that fuses and shards a checkpoint's layers in its own way.
#pragma once

#include <span>
#include <variant>
#include <vector>

#include "bitlathe/weight.hpp"
#include "checkpoints/entry.hpp"

namespace bitlathe {

using Layer = checkpoints::Entries::value_type;

struct Cut {
  std::variant<const Layer*, Weight> whole;
  std::int64_t expert;  // 0 of a matrix
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t first_column;
  std::int64_t columns;
};

// Each expert has the rows of its cuts: one cut after another, or a row of each in turn. A matrix is one expert.
WeightSource assembled(std::span<const std::vector<Cut>> experts, bool is_stack, bool interleave);

}  // namespace bitlathe
