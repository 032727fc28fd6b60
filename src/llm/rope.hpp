// The frequencies of rotary position embeddings, with the scalings that stretch them over a longer context.
#pragma once

#include <limits>
#include <vector>

#include "checkpoints/audit.hpp"

namespace bitlathe::llm {

struct RopeTable {
  std::int64_t pairs = 0;          // of a head's columns that turn
  std::vector<float> frequencies;  // [pairs], and for LongRoPE as many again, for sequences past `short_length`
  double amplitude = 1;
  std::int64_t short_length = std::numeric_limits<std::int64_t>::max();
  std::int64_t stretched_context = 0;  // what YaRN makes of the original one
};

// `parameters` is transformers' rope_parameters, or its older rope_scaling. What it lacks comes from `config`.
RopeTable rope_table(const checkpoints::Settings& parameters, const checkpoints::Settings& config, double theta,
                     std::int64_t head_width, const checkpoints::Audit& audit, bool may_be_partial = false);

}  // namespace bitlathe::llm
