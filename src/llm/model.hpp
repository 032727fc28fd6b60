// A decoder's weights, on its device. Its vectors are float32.
#pragma once

#include "bitlathe/llm.hpp"
#include "bitlathe/matmul.hpp"
#include "llm/config.hpp"
#include "llm/tensors.hpp"
#include "ops/matmul/bundled_plans.hpp"
#include "ops/moe/expert_cache.hpp"

namespace bitlathe::llm {

struct Norm {
  Array weight;

  // For a norm that is folded into the matmuls around it, where the residual meets the weight before it is divided. So
  // small a weight leaves float16 room for residuals up to 262,000.
  Array scaled;  // [1, hidden]
  double scale = 1;
};

struct Mlp {
  Linear gate_up;  // one part with their rows interleaved, or two
  Linear down;
};

struct Experts {
  Linear router;
  Mlp stacks;

  // For ExpertsConfig::Beside::normed.
  std::optional<Array> scales;  // of each expert's output
  Array router_norm;
  Array norm;
  Array after_norm;
  Array after_dense_norm;
};

// As in GatedDelta.
struct DeltaWeights {
  Array taps;
  Array decays;
  Array norm;  // of each head's output
};

// The branch that mixes in a layer's own embedding.
struct LayerInput {
  Linear gate;
  Linear projection;
  std::optional<Array> after_norm;
};

// It has only the parts that its config calls for.
struct Layer {
  Norm attention_norm;
  Linear projection;                // of the gates, if there are any; then of q, k and v
  std::optional<Array> head_norms;  // as Rope::norm_weights
  std::optional<Array> sinks;
  DeltaWeights delta;
  Linear output;
  std::optional<Array> after_attention_norm;

  Norm mlp_norm;
  Mlp mlp;
  Experts experts;
  std::optional<Array> after_mlp_norm;

  LayerInput input;
  double scale = 1;  // of the residual, at its end
};

// The layers' own embeddings are the sum of a row of the table and a projection of the token's embedding.
struct LayerEmbeddings {
  Linear table;
  Linear projection;
  Array norm;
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
  LayerEmbeddings layer_embeddings;
  std::vector<Array> frequencies;  // for each of the config's ropes
  std::vector<Layer> layers;
  Norm final_norm;
  Linear head;
  std::unique_ptr<ExpertCache> expert_cache;  // if the experts lie in one

  [[nodiscard]] std::vector<Weight> multiplied_weights() const;
  [[nodiscard]] std::int64_t bytes_read_per_token() const;
};

}  // namespace bitlathe::llm
