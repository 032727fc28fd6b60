// What decides a dense decoder's arithmetic, from its config in the form that transformers has.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "llm/rope.hpp"
#include "ops/attention.hpp"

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
};

struct LayerConfig {
  std::int64_t window = no_window;
  std::size_t rope = 0;  // which of the model's
};

struct Config {
  std::int64_t vocabulary = 0;
  std::int64_t hidden = 0;
  std::int64_t intermediate = 0;
  std::int64_t query_heads = 0;
  std::int64_t key_heads = 0;
  std::int64_t head_width = 0;
  std::int64_t context = 0;
  std::vector<LayerConfig> layers;
  std::vector<RopeTable> ropes;
  std::string activation;
  double epsilon = 0;
  double attention_scale = 1;
  double embedding_scale = 1;
  float norm_offset = 0;         // added to each norm's weights
  bool may_rotate_part = false;  // of each head
  bool ties_embedding = false;
  bool overflows_float16 = false;
  bool has_qkv_bias = false;
  bool has_output_bias = false;
  bool has_mlp_bias = false;
  TensorNames names;
};

// What an architecture has to say beyond the settings that all have.
struct Architecture {
  std::string_view model_type;
  std::string_view defaults;  // transformers', in JSON
  std::string_view keys;      // its own settings, as Audit::check_keys takes them
  void (*configure)(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit);
};

// Each is a file in models/.
extern const Architecture llama, mistral, smollm3, qwen2, qwen3, phi3, gemma3;

Config read_config(const checkpoints::Settings& whole, const checkpoints::Audit& audit);

// For the architectures.
double positive(const checkpoints::Settings& setting, std::optional<double> if_absent = {});
std::int64_t count_in(const checkpoints::Settings& setting, std::int64_t most = 1 << 26);  // at least 1
void use_one_rope(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit);

// Gives the sliding_window to the layers that layer_types names, or without that to those for which `slides` holds.
void set_windows(Config& config, const checkpoints::Settings& settings,
                 const std::function<bool(std::int64_t)>& slides);

}  // namespace bitlathe::llm
