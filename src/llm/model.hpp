// A dense decoder's weights, on its device.
#pragma once

#include "bitlathe/llm.hpp"
#include "bitlathe/matmul.hpp"
#include "llm/config.hpp"
#include "llm/tensors.hpp"
#include "ops/matmul/bundled_plans.hpp"

namespace bitlathe::llm {

struct Norm {
  Array weight;  // float32 [hidden]

  // For a norm that is folded into the matmuls around it, where the residual meets the weight before it is divided. So
  // small a weight leaves float16 room for residuals up to 262,000.
  Array scaled;  // [1, hidden]
  double scale = 1;
};

struct Layer {
  Norm attention_norm;
  Linear qkv;
  std::optional<Array> qk_norms;  // [2, head width]
  Linear output;
  std::optional<Array> after_attention_norm;
  Norm mlp_norm;
  Linear gate_up;  // one part with their rows interleaved, or two
  Linear down;
  std::optional<Array> after_mlp_norm;
};

struct Decoder {
  const Device::Facts* facts = nullptr;
  Config config;
  DType activations = DType::float32;  // between the matmuls. The residual stream is always float32.
  DType cache = DType::float16;
  std::optional<Activations> rounding;  // of each matmul's x
  bool batch_invariant = false;
  PlanChooser choose;  // for a bundle

  Linear embedding;
  std::vector<Array> frequencies;  // for each of the config's ropes
  std::vector<Layer> layers;
  Norm final_norm;
  Linear head;

  [[nodiscard]] std::vector<Weight> multiplied_weights() const;
  [[nodiscard]] std::int64_t bytes_read_per_token() const;
};

// The checkpoint is as `checkpoints::as_model` leaves it. With no device, the result is only a description.
Decoder load_decoder(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options, const Device::Facts& facts,
                     Device* device);

}  // namespace bitlathe::llm
