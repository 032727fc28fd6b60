// Qwen2 and Qwen2.5, whose q, k and v have biases; and Qwen3, which norms each query and key instead, and may have
// experts.
#include <algorithm>

#include "llm/config.hpp"

namespace bitlathe::llm {
namespace {

constexpr std::string_view qwen_keys = "use_sliding_window sliding_window max_window_layers layer_types";

void configure_qwen(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit) {
  use_one_rope(config, settings, audit);
  const bool has_window = settings["use_sliding_window"].flag(false) && settings["sliding_window"];
  set_windows(config, settings,
              [&](std::int64_t layer) { return has_window && layer >= settings["max_window_layers"].integer(); });
}

void configure_qwen2(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit) {
  configure_qwen(config, settings, audit);
  config.has_qkv_bias = true;
  config.has_output_bias = false;
}

void configure_qwen3(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit) {
  configure_qwen(config, settings, audit);
  config.names.qk_norms = {"self_attn.q_norm", "self_attn.k_norm"};
}

void configure_qwen3_moe(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit) {
  configure_qwen3(config, settings, audit);
  set_windows(config, settings, [&](std::int64_t /*layer*/) {
    return settings["use_sliding_window"].flag(false) && settings["sliding_window"];
  });
  const std::vector<LayerConfig> dense = config.layers;
  use_experts(config, settings["num_local_experts"].otherwise(settings["num_experts"]), settings["num_experts_per_tok"],
              settings["moe_intermediate_size"]);
  config.experts.renormalizes = settings["norm_topk_prob"].flag(false);
  Shape listed;
  for (const checkpoints::Settings& layer : settings["mlp_only_layers"].items()) listed.push_back(layer.integer());
  for (std::int64_t i = 0; i < std::ssize(dense); ++i) {
    if (std::ranges::count(listed, i) > 0 || (i + 1) % count_in(settings["decoder_sparse_step"]) != 0)
      config.layers[i] = dense[i];
  }
}

}  // namespace

const Architecture qwen2{"qwen2",
                         R"({"hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
                             "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28})",
                         qwen_keys, configure_qwen2};

const Architecture qwen3{"qwen3",
                         R"({"hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
                             "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28,
                             "head_dim": 128})",
                         qwen_keys, configure_qwen3};

const Architecture qwen3_moe{
    "qwen3_moe",
    R"({"hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
                                 "num_key_value_heads": 4, "sliding_window": 4096, "max_window_layers": 0,
                                 "intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts": 128,
                                 "num_experts_per_tok": 8, "decoder_sparse_step": 1})",
    "*sliding_window num_experts num_local_experts num_experts_per_tok moe_intermediate_size "
    "norm_topk_prob decoder_sparse_step mlp_only_layers shared_expert_intermediate_size=0 use_qk_norm=true",
    configure_qwen3_moe};

}  // namespace bitlathe::llm
