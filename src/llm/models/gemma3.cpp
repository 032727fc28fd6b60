// Gemma 3. Each branch has a norm after it too, and most layers have a window and a rotation of their own.
#include <cmath>

#include "llm/config.hpp"

namespace bitlathe::llm {
namespace {

void configure_gemma3(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit) {
  const checkpoints::Settings ropes = settings["rope_parameters"];
  audit.check_keys(ropes, "full_attention sliding_attention");
  config.ropes = {rope_table(settings["rope_scaling"].otherwise(ropes["full_attention"]), settings,
                             positive(ropes["full_attention"]["rope_theta"].otherwise(settings["rope_theta"])),
                             config.head_width, audit),
                  rope_table(ropes["sliding_attention"], settings, positive(settings["rope_local_base_freq"]),
                             config.head_width, audit)};
  set_windows(config, settings,
              [&](std::int64_t layer) { return (layer + 1) % count_in(settings["sliding_window_pattern"]) != 0; });
  for (LayerConfig& layer : config.layers) layer.rope = layer.window != no_window ? 1 : 0;

  config.attention_scale = 1 / std::sqrt(positive(settings["query_pre_attn_scalar"]));
  config.embedding_scale = std::sqrt(static_cast<double>(config.hidden));
  config.norm_offset = 1;
  config.overflows_float16 = true;
  config.names.qk_norms = {"self_attn.q_norm", "self_attn.k_norm"};
  config.names.after_attention_norm = "post_attention_layernorm";
  config.names.mlp_norm = "pre_feedforward_layernorm";
  config.names.after_mlp_norm = "post_feedforward_layernorm";
}

}  // namespace

const Architecture gemma3{
    "gemma3_text",
    R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "tie_word_embeddings": true, "rope_theta": 1e6,
        "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6})",
    "hidden_activation rope_local_base_freq query_pre_attn_scalar sliding_window sliding_window_pattern layer_types",
    configure_gemma3};

}  // namespace bitlathe::llm
