// What decides a decoder's arithmetic, from its config in the form that transformers has.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "llm/rope.hpp"
#include "ops/attention.hpp"
#include "ops/gated_delta.hpp"

namespace bitlathe::llm {

// Of a layer's tensors, after "model.layers.N.". One that the architecture lacks is empty.
struct TensorNames {
  std::string attention_norm = "input_layernorm";
  std::vector<std::string> qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};  // or one for all
  std::vector<std::string> qk_norms = {};
  std::string output = "self_attn.o_proj";
  std::string after_attention_norm = {};
  std::string mlp_norm = "post_attention_layernorm";
  std::vector<std::string> gate_up = {"mlp.gate_proj", "mlp.up_proj"};  // or one for both
  std::string down = "mlp.down_proj";
  std::string after_mlp_norm = {};
  std::string router = "mlp.gate";
  std::string experts = "mlp.experts";
};

struct LayerConfig {
  std::int64_t head_width = 0;
  std::int64_t key_heads = 0;
  std::int64_t intermediate = 0;  // of its dense MLP, if it has one
  std::int64_t window = no_window;
  std::size_t rope = 0;  // which of the model's
  bool has_experts = false;
  bool is_recurrent = false;                       // it has the gated delta rule in place of attention
  bool projects_values = true;                     // otherwise they come from the keys' projection
  std::optional<std::size_t> reads_cache_of = {};  // an earlier layer. This one then projects only queries.

  [[nodiscard]] bool has_cache() const { return !is_recurrent && !reads_cache_of; }
};

struct ExpertsConfig {
  // How a layer's dense MLP joins its experts, if it has both.
  enum class Beside : std::uint8_t {
    nothing,
    gated,   // Qwen's shared expert: it has the same input, and the router has one more logit for its gate
    normed,  // Gemma 4: each has a norm before and after it, and the router one of its own
  };

  std::int64_t count = 0;
  std::int64_t top_k = 0;
  std::int64_t intermediate = 0;
  bool renormalizes = true;
  bool are_interleaved = false;  // as gpt-oss stores them: rows of gate and up alternate, and floats are transposed
  Beside beside = Beside::nothing;

  [[nodiscard]] std::int64_t logits() const { return count + (beside == Beside::gated ? 1 : 0); }
};

struct Config {
  std::int64_t vocabulary = 0;
  std::int64_t hidden = 0;
  std::int64_t query_heads = 0;
  std::int64_t context = 0;
  std::vector<LayerConfig> layers;
  std::vector<RopeTable> ropes;
  ExpertsConfig experts;
  DeltaHeads delta_heads;
  std::int64_t layer_input_width = 0;  // of the embedding that each layer has for itself
  std::string activation;
  double epsilon = 0;
  double attention_scale = 1;
  double embedding_scale = 1;
  std::optional<double> logit_cap;
  float norm_offset = 0;         // added to each norm's weights
  bool may_rotate_part = false;  // of each head
  bool ties_embedding = false;
  bool overflows_float16 = false;
  bool has_sinks = false;
  bool norms_values = false;
  bool gates_attention = false;  // by a sigmoid. Each head of queries is followed by one of gates.
  bool scales_layers = false;    // each one multiplies the residual by a number
  bool has_qkv_bias = false;
  bool has_output_bias = false;
  bool has_mlp_bias = false;
  TensorNames names;

  [[nodiscard]] std::int64_t recurrent_layers() const;
  [[nodiscard]] std::int64_t projected_width(const LayerConfig& layer) const;  // of what its first matmul gives
  [[nodiscard]] std::int64_t mixed_width(const LayerConfig& layer) const;      // of what attention gives
};

// What an architecture has to say beyond the settings that all have.
struct Architecture {
  std::string_view model_type;
  std::string_view defaults;  // transformers', in JSON
  std::string_view keys;      // its own settings, as Audit::check_keys takes them
  void (*configure)(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit);
  std::string_view outer_type = {};  // of a model that has this one for its text
};

// Each is a file in models/.
extern const Architecture llama, mistral, mixtral, smollm3, qwen2, qwen3, qwen3_moe, qwen3_5, qwen3_5_moe, phi3, gemma3,
    gemma4, gemma4_unified, gpt_oss;

Config read_config(const checkpoints::Settings& whole, const checkpoints::Audit& audit);

// For the architectures.
double positive(const checkpoints::Settings& setting, std::optional<double> if_absent = {});
std::int64_t count_in(const checkpoints::Settings& setting, std::int64_t most = 1 << 26);  // at least 1
std::int64_t head_width_in(const checkpoints::Settings& setting, std::int64_t if_absent);
std::int64_t key_heads_in(const checkpoints::Settings& setting, const Config& config);
void use_one_rope(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit);

// All layers get the experts, in place of their dense MLP.
void use_experts(Config& config, const checkpoints::Settings& count, const checkpoints::Settings& top_k,
                 const checkpoints::Settings& intermediate);

// Which layers layer_types gives that type and not full attention, or without it those for which `has_type` holds.
std::vector<bool> layers_of_type(const Config& config, const checkpoints::Settings& settings, std::string_view type,
                                 const std::function<bool(std::int64_t)>& has_type);

// Gives the sliding_window to those of sliding attention.
void set_windows(Config& config, const checkpoints::Settings& settings,
                 const std::function<bool(std::int64_t)>& slides);

}  // namespace bitlathe::llm
