#pragma once

#include "llm/cache_layout.hpp"
#include "llm/step.hpp"

namespace bitlathe::llm {

// All that a step's launches point at, beside the weights.
struct StepMemory {
  StepInputs inputs;
  StepArrays arrays;
  CacheLayout cache;
  std::optional<ArrayView> histories;
};

// The most rows in a QueryTile.
std::int64_t tile_rows(const Decoder& model);

// From the step's tokens to the next ones.
LaunchList step_launches(const Decoder& model, const StepShape& shape, const StepMemory& memory);

// Where a matmul's x lies, and when.
struct MatmulInput {
  const Linear::Part* part;
  ArrayView x;
  std::size_t launches_before;
  bool ends_sublayer = false;  // by adding its result, as it is, to the residual
};

// A step in parts, for calibration. Each needs only its own matrices, and hands the next no more than what is Carried.
struct StepPart {
  LaunchList list;
  std::vector<MatmulInput> inputs;
};

StepPart embedding_part(const Decoder& model, const StepShape& shape, const StepMemory& memory);

// Layer i has its attention in sublayer 2 i, and its feed-forward network in the next.
StepPart sublayer_part(const Decoder& model, const StepShape& shape, const StepMemory& memory, std::size_t sublayer);

StepPart head_part(const Decoder& model, const StepShape& shape,
                   const StepMemory& memory);  // for every row; without a head, only the norm

}  // namespace bitlathe::llm
