// A step runs the model once, on a row for each new token of several sequences. Its launches depend only on its shape.
#pragma once

#include <compare>

#include "llm/model.hpp"

namespace bitlathe::llm {

struct StepLimits {
  std::int64_t prompt_rows;  // beside a row for each sequence
  std::int64_t sequences;    // and rows that give logits
};

StepLimits step_limits(const Target& target);

// A GPU's counts are rounded up, so that a few shapes serve all steps.
struct StepShape {
  std::int64_t rows = 0;
  std::int64_t singles = 0;  // the first rows, each the only one of its sequence
  std::int64_t tiles = 0;
  std::int64_t chunks = 0;   // sequences, if the model has recurrent layers
  std::int64_t outputs = 0;  // rows that give logits
  std::int64_t splits = 1;
  bool gathers = false;  // the outputs are not simply all rows
  bool filters = false;
  bool has_histories = false;
  bool has_log_probabilities = false;

  auto operator<=>(const StepShape&) const = default;
};

std::int64_t padded_count(const Target& target, std::int64_t count);

// Other steps of up to so many rows need no kernels but theirs.
std::vector<StepShape> shapes_with_all_kernels(const Target& target, std::int64_t most_rows);

// What the host says of a step. It lies in one block, so that one copy brings it to the device. All are int32.
struct StepInputs {
  StepInputs(const StepShape& shape, std::int64_t most_listed, void* address, const std::string& memory);

  ArrayView settings;  // a ChoiceSettings for each output
  ArrayView rows;      // a TokenRow for each
  ArrayView tiles;     // a QueryTile for each
  ArrayView chunks;    // likewise
  ArrayView output_rows;
  ArrayView pages;  // last, as only its start is used
  std::int64_t size = 0;
};

// What the kernels hand on. It lies in one block too, with room for the largest step and the widest layer.
struct StepArrays {
  StepArrays(const Decoder& model, const StepShape& largest, void* address);

  // What a row still needs after the last attention. Only the rows that give logits go on from there.
  struct Carried {
    ArrayView residual;
    ArrayView attended;
    ArrayView layer_inputs;
  };

  ArrayView tokens;
  Carried all;
  Carried kept;
  ArrayView squares;  // of a folded norm
  ArrayView normed;
  ArrayView heads;
  ArrayView gated;   // the product, and where they are multiplied apart the gates and the ups
  ArrayView branch;  // what attention or the MLP adds to the residual
  ArrayView spare;   // like it
  ArrayView floats;  // two matrices, for scratch
  ArrayView router_logits;
  ArrayView expert_ids;
  ArrayView expert_weights;
  ArrayView logits;
  ArrayView results;  // a Choice for each output. They last into the next step.
  std::int64_t size = 0;
};

StepShape largest_step(const Target& target);

}  // namespace bitlathe::llm
